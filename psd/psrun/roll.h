/* Which workers are still worth waiting for, by shard 0's reports.
 *
 * One that was in the job to its end may be saving or evaluating, and has all the time it takes.
 * One that was evicted for hanging, or that `psctl stop` found outside the job, has nothing to do.
 */
#ifndef PSD_PSRUN_ROLL_H
#define PSD_PSRUN_ROLL_H

#include "proto/bounds.h"
#include "proto/message.h"
#include "psd/psrun/settings.h"

struct roll {
    bool outside[MAX_WORKERS]; /* by rank */
    bool stopped;              /* by psctl */
    bool unfinished;           /* the shard holds a job that could go on */
    uint64_t empty_since_ms;   /* unless 0: since then the job has had no worker */
    uint64_t short_since_ms;   /* unless 0: since then the first step has lacked workers */
};

void roll_hear(struct roll *roll, const Pb__ShardReport *report);

/* Shard 0 is out of reach. */
void roll_hear_nothing(struct roll *roll);

/* Fails once the first step can never begin with the `live` of `started` workers. */
int roll_check_quorum(struct roll *roll, const Pb__ShardReport *report, int live, int started,
                      const struct settings *settings, struct error *error);

/* Why the rank should be ended now, or NULL. */
const char *roll_dismissal(const struct roll *roll, int rank, const struct settings *settings);

#endif
