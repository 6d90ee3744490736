/* The part of task 0 that sees the whole job. It deals out the work, takes every task through the
 * stages of note.h, and decides the exit status. It starts no process. */
#ifndef PSD_PSRUN_CHIEF_H
#define PSD_PSRUN_CHIEF_H

#include "psd/psrun/deal.h"
#include "psd/psrun/place.h"
#include "psd/psrun/probe.h"

enum stage {
    STAGE_GATHERING,
    STAGE_PREPARING, /* the shards start */
    STAGE_RUNNING,
    STAGE_STOPPING, /* the workers have been told to stop */
    STAGE_SAVING,
    STAGE_ENDING, /* the shards have been */
    STAGE_OVER,
};

struct chief {
    /* Set by the owner. */
    struct listener listener; /* only its net */
    const struct settings *settings;
    const struct place *place;
    const struct secret *secret; /* of the shards, from the time that they run */

    struct deal deal;
    struct caller *callers;
    enum stage stage;
    uint64_t stage_ms, second_ms, reminded_ms;
    int live_workers, failed_workers;
    bool started; /* the workers */
    bool has_exited[MAX_WORKERS];

    int status;         /* of the first failure */
    struct error cause; /* of that */
    bool fatal;

    struct probe probe;
    uint64_t short_since_ms; /* unless 0: since then the first step has lacked workers */
};

int chief_init(struct chief *chief, struct error *error);

/* Several times a second. */
void chief_tick(struct chief *chief);

/* Whether task 0 should stay a moment, for others to hear the verdict. */
bool chief_lingers(const struct chief *chief);

#endif
