/* Which workers are still worth waiting for, by the reports on all of the program's jobs. They come
 * from shard 0 or, in a set with copies, from whoever has a job's token queue.
 *
 * One that was in a job to its end may be saving or evaluating, and has all the time it takes.
 * One that was evicted for hanging, or that `psctl stop` found outside the job, has nothing to do.
 */
#pragma once

#include "proto/bounds.h"
#include "psd/psrun/deal.h"
#include "psd/psrun/probe.h"

struct followed_job;

struct roll {
    /* Set by the owner, but for the address. */
    struct probe_target shard;
    const struct deal *deal;
    void (*heard)(struct roll *roll, struct followed_job *job, const Pb__ShardReport *report);

    int informant;          /* the shard that lists the jobs, and is asked where they are */
    bool knows_set, astray; /* a shard has been in a set, and the informant is not */
    struct probe lister;
    struct followed_job *jobs; /* all that it has ever heard of */
    bool outside[MAX_WORKERS]; /* by rank */
    bool stopped;              /* the last job that ran, by psctl */
    bool fixed;                /* one has had fixed ranks */
    bool unfinished;           /* the shard holds a job that could go on */
    bool attended;             /* by a worker or an observer */
    uint64_t empty_since_ms;   /* unless 0: since then no job has had a worker */
};

/* Once a second while the workers run: asks for news. */
void roll_call(struct roll *roll);

/* A shard that is likely to know of all jobs. */
const struct probe_target *roll_informant(struct roll *roll);

void roll_send_heartbeats(struct roll *roll);
void roll_close(struct roll *roll);

/* From `heard`. Fails once the first step can never begin with the `live` of `started` workers. */
int roll_check_quorum(struct followed_job *job, const Pb__ShardReport *report, int live,
                      int started, struct error *error);

/* Why the rank should be ended now, or NULL. */
const char *roll_dismissal(const struct roll *roll, int rank);
