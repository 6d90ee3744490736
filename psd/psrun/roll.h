/* Which workers are still worth waiting for, by shard 0's reports on all of the program's jobs.
 *
 * One that was in a job to its end may be saving or evaluating, and has all the time it takes.
 * One that was evicted for hanging, or that `psctl stop` found outside the job, has nothing to do.
 */
#pragma once

#include "proto/bounds.h"
#include "psd/psrun/probe.h"

struct followed_job;

struct roll {
    /* Set by the owner. */
    struct probe_target shard;
    void (*heard)(struct roll *roll, struct followed_job *job, const Pb__ShardReport *report);

    struct probe lister;
    struct followed_job *jobs; /* all that it has ever heard of */
    bool outside[MAX_WORKERS]; /* by rank */
    bool stopped;              /* the last job that ran, by psctl */
    bool unfinished;           /* the shard holds a job that could go on */
    bool attended;             /* by a worker or an observer */
    uint64_t empty_since_ms;   /* unless 0: since then no job has had a worker */
};

/* Once a second while the workers run: asks for news. */
void roll_call(struct roll *roll);

void roll_send_heartbeats(struct roll *roll);
void roll_close(struct roll *roll);

/* From `heard`. Fails once the first step can never begin with the `live` of `started` workers. */
int roll_check_quorum(struct followed_job *job, const Pb__ShardReport *report, int live,
                      int started, struct error *error);

/* Why the rank should be ended now, or NULL. */
const char *roll_dismissal(const struct roll *roll, int rank);
