/* Where a worker stands in its job. It is a member from the id that shard 0 gives it until it loses
 * any connection, and then joins again under a new id. */
#pragma once

#include "libworker/core/config.h"

enum phase {
    PHASE_DORMANT,    /* no connections: not yet joining, or lost while the caller is in a step */
    PHASE_CONNECTING, /* until every shard has said who it is */
    PHASE_CLAIMING,
    PHASE_QUERYING,
    PHASE_PAUSED,   /* before claiming again */
    PHASE_FETCHING, /* a checkpoint that other shards wrote */
    PHASE_RESETTING,
    PHASE_SEEDING,
    PHASE_ATTACHING,
    PHASE_LINKING,
    PHASE_LOADING,
    PHASE_ENLISTING,
    PHASE_RUNNING,
    PHASE_LEAVING,
    PHASE_CLOSED,
};

struct membership {
    const struct client_config *config;
    enum phase phase;
    int failure; /* a final LW_E* code, with `error` */
    struct error error;

    uint64_t stamp; /* these two are 0 while it is no member */
    uint32_t worker;
    uint64_t loaded_step; /* the job had come this far before the values were fetched */
    struct point entry;   /* which becomes `point` once it runs */

    struct point point; /* its job, and the furthest that it has been */
    bool has_values;    /* of that job */
    bool joined;        /* it has run, in any job */
    lw_stats stats;     /* joins, shared_shards, job_steps and job_samples */
    struct span join_span;

    /* Its last membership, which a job that has moved takes up again. */
    struct former {
        uint32_t worker;
        uint64_t generation;
        uint64_t rested; /* 1 + the step for which it had all values, or 0 */
        uint64_t stamp;
    } former;
};

void membership_enter(struct membership *member, enum phase phase);
void membership_begin(struct membership *member, uint64_t stamp, uint32_t worker,
                      struct point entry);
void membership_run(struct membership *member, uint32_t shared_shards);

/* Once all connections are closed. `grants_open` says that a shard may still write the arenas. */
void membership_end(struct membership *member, bool grants_open, uint64_t rested);
void membership_fail(struct membership *member, int code, const char *reason);

/* The job has come this far, and the values at hand may have all of that in them. */
void membership_note_reach(struct membership *member, uint64_t step, uint64_t position);

/* What lw_get_stats() is to say of the job. */
void membership_note_progress(struct membership *member, uint64_t steps, uint64_t samples);
