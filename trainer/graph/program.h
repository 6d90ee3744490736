/* A program queues the calls of a plan on a stream. Where the back end can record, a stretch of
 * calls that comes a second time is recorded, and replayed from then on. */
#pragma once

#include "trainer/backend/probe.h"
#include "trainer/graph/plan.h"

/* The device memory that calls use. */
struct addresses {
    char *arena;
    float **values, **gradients; /* of each variable */
    const uint8_t *pixels;       /* the only one that may change without program_forget() */
    int32_t *labels;
    struct op_score *scores;
    struct op_step *step;
};

struct stretch;

struct program {
    const struct graph *graph;
    struct plan *plan;
    struct stretch *stretches; /* by their first call */
};

/* Takes over the plan, even if it fails. */
int program_init(struct program *program, const struct graph *graph, struct plan *plan,
                 struct error *error);

/* These need an idle stream, and accept a program of zeros. Forgetting drops the recordings. */
void program_forget(struct program *program);
void program_free(struct program *program);

/* Queues the calls from `first` to before `end`. The probe, which may be NULL, gets a slice for
 * each call, or one for all that a recording holds. */
void program_run(struct program *program, struct stream *stream, const struct addresses *addresses,
                 int first, int end, struct probe *probe);
