/* The part of task 0 that sees the whole job. It deals out the work, takes every task through the
 * exchange of note.h, and decides the exit status. It starts no process. */
#pragma once

#include "psd/psrun/outcome.h"
#include "psd/psrun/place.h"
#include "psd/psrun/roll.h"

enum chief_state {
    CHIEF_GATHERING,
    CHIEF_PREPARING, /* the shards start */
    CHIEF_RUNNING,
    CHIEF_STOPPING, /* the workers have been told to stop */
    CHIEF_SAVING,
    CHIEF_STORING, /* the shards stay until the values are somewhere else too */
    CHIEF_ENDING,  /* the shards have been told to stop */
    CHIEF_OVER,
};

struct chief {
    /* Set by the owner. */
    struct listener listener; /* only its net */
    const struct settings *settings;
    struct place *place;

    struct deal deal;
    struct caller *callers;
    enum chief_state state;
    uint64_t entered_ms, second_ms, reminded_ms;
    int live_workers, failed_workers;
    bool secrets_differ; /* among the tasks, or one has none */
    bool started;        /* the workers */
    bool lost_a_shard;   /* with its task */
    bool has_exited[MAX_WORKERS];

    int status;         /* of the first failure */
    struct error cause; /* of that */
    bool fatal, interrupted;

    struct roll roll;    /* follows shard 0 while the workers run */
    struct probe lister; /* then asks it which jobs need a last checkpoint, */
    json_t *unsaved;     /* and these are their names */
    struct outcome outcome;
};

int chief_init(struct chief *chief, struct error *error);

/* Several times a second. */
void chief_tick(struct chief *chief);

void chief_send_heartbeats(struct chief *chief);

/* Whether task 0 should stay a moment, for others to hear the verdict. */
bool chief_lingers(const struct chief *chief);
