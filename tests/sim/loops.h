/* The programs of workers that make collective calls, in place of the training loop of trainers.c,
 * and the plain model of a state that workers hold. */
#pragma once

#include "tests/sim/sim.h"

struct loop {
    /* Makes one call, and returns its result, or LW_DONE when the program exits. */
    int (*call)(struct loop *loop, struct error *error);
    void (*end)(struct loop *loop); /* as its process does */

    struct client *client;
    const char *name;
    struct habits habits;
    bool dismissed;
};

/* The same bytes for the same key. With `finite` they are that as floats of any width. */
void fill_bytes(void *to, size_t size, uint64_t key, bool finite);

/* Whether that many floats travel rounded in a sum or a mean. */
static inline bool is_narrowed(uint64_t count)
{
    return focus->spec.wire && count * sizeof(float) >= focus->layout->frame_bytes / 16;
}

/* ---- ranks.c */

/* Hires the ranks of a new world, with a script of calls that they all follow. */
void ranks_launch(uint64_t delay_us);
struct loop *rank_start(struct habits habits, struct seat *seat);

/* What a launcher does, in each of the operator's rounds. */
void ranks_tend(void);

/* ---- holders.c */

struct loop *holder_start(void);

/* Of a worker that resets the job, and has held the lead since `claimed_us`. */
void holder_check_plan(const struct client *client, uint64_t claimed_us);

/* ---- states.c */

#define SIM_REST_BYTES 300
#define SIM_STATE_BYTES                                                                            \
    (SIM_VARIABLES * SIM_VARIABLE_CHUNKS * SIM_CHUNK_ELEMENTS * sizeof(float) + SIM_REST_BYTES)
#define SIM_STEP_CALLS 3

/* All of its bytes follow from its id, with which they begin. */
struct state {
    struct state *older;
    uint32_t id;
    uint64_t job; /* 0 for a worker's initial one */
    uint64_t step, position;
    bool filed; /* it has been in a whole checkpoint */
    uint64_t samples[SIM_SAMPLES / 64];
};

/* One step of one generation. */
struct round {
    struct round *older;
    uint64_t stamp, step;
    struct state *before, *after;
    uint64_t outcome; /* a hash of what its calls gave */
    uint32_t count;
    struct stake {
        lw_token token;
        uint32_t weight;
        uint64_t key; /* of its gradient */
    } shares[64];
};

struct state *state_create(void);

/* The rest, then each variable. `to` has SIM_STATE_BYTES. */
size_t state_write(const struct state *state, uint8_t *to);
size_t state_rest_bytes(const struct state *state);

/* Where a variable lies in those bytes. The number past the last gives their end. */
size_t state_offset(uint32_t variable);

/* Fails unless the bytes are wholly those of one state. */
struct state *state_read(const uint8_t *bytes, const char *reader);

struct upload *state_upload(const struct state *state, uint32_t shard_count);

/* Fails unless a shard's part holds the state that its point names. Returns that. */
struct state *state_check_part(const struct tensors *tensors, struct point point);

/* A worker begins that step from `state`, which must be what all others begin it from. */
struct round *round_begin(uint64_t stamp, uint64_t job, const lw_token *token, struct state *state);

/* Adds a worker's gradient, which it writes to `to`, and returns the number of its share. */
uint32_t round_give(struct round *round, const lw_token *token, uint32_t weight, float *to,
                    size_t count);
void round_check_mean(const struct round *round, uint32_t own, const float *mean, size_t count);

/* A worker has completed the step. Returns the state that it has now. */
struct state *round_end(struct round *round, uint64_t job, uint64_t outcome);

/* A worker takes `state` for the one with which that generation ended the job. */
void state_check_final(struct state *state, uint64_t stamp, struct point end);
