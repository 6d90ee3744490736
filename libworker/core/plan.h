/* What the worker that holds the lead makes of the shards' states: join the job, start one, or
 * recover it. This is the only place that decides so, and it changes nothing but the views. */
#pragma once

#include "proto/shard_set.h"
#include "proto/spec.h"

/* One shard's State. */
struct view {
    const char *address;
    bool named; /* its checkpoint folder, by the user */
    Pb__Phase phase;
    struct point point;
    uint64_t stamp;
    uint32_t workers;
    bool busy, unstored, worthless, young, lost_workers, lost_lately;
    struct error read_failure;
    struct point *ended;
    struct part *parts;
    size_t ended_count, part_count;
    uint8_t *job;
    size_t job_size;

    Pb__Source source; /* a result, for PLAN_RESET */
};

/* Replaces the view's contents. It starts as zeros. */
int view_read(struct view *view, const struct remote *shard, const struct frame *frame,
              struct error *error);
void view_free(struct view *view);

bool view_has(const struct view *view, struct part part);

struct planner {
    const Pb__Job *spec;
    const char *job_name;
    struct point mine; /* the job whose values this worker has, and how far; else zeros */
    bool contributed;  /* to that job, beyond a first step that may never have arrived */
    bool joined;       /* any job, and so its initial values are gone */
    bool restart, observer;
    bool out_of_patience; /* its plans have suspected the list for longer than a timeout */
    bool courteous;       /* it has only just reached the shards, as others may be about to */
    uint64_t fresh_job;   /* the id for a new one */

    /* Where the workers hold the variables. */
    uint64_t rewound_stamp; /* of a generation that cannot go on, */
    uint64_t wanted_step;   /* since its workers' newest state is that of this step */
    bool has_moved_state;   /* the generation began with a move, from this worker's state */
    bool ran_rewound;       /* this worker has that generation's own state */
    struct part mixed;      /* a checkpoint that is not whole after all, and its upload */
};

struct plan {
    enum {
        PLAN_ATTACH, /* to `point`'s job */
        PLAN_RESET,  /* every shard to `point`, from its view's source */
        PLAN_END,    /* tell the shards that the job ended at `point`, and look again */
        PLAN_DONE,   /* this worker's job ended at `point` */
        PLAN_WAIT,   /* for `reason` */
        PLAN_REFUSE, /* for `reason` */
    } verdict;
    struct point point;
    Pb__Job spec; /* the planner's, with the terms that the job is to have */
    struct point restored;
    uint32_t foreign_parts; /* not 0: the lead reads that checkpoint's files, to deal or to hold */
    uint64_t upload;        /* that they are of, */
    bool unfiled;           /* some of it only in a shard's memory */
    uint64_t lost_steps;    /* whose state nobody holds any more */
    bool discard, state_lost, suspects_list;
    bool stored;      /* PLAN_END: and that they need not keep its values. PLAN_DONE: in files */
    bool could_go_on; /* a worker with newer values than this one's would not have to roll back */
    struct part passed_over; /* a checkpoint of this model that a new job does not resume from */
    struct error reason;
    struct error change; /* the first setting that this worker changes, if any */
};

void plan_make(struct plan *plan, const struct planner *planner, struct view *views,
               uint32_t count);
