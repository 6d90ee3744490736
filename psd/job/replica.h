/* One part of a job, as a member keeps it that does not serve it: the part's copy, or a part of the
 * next placement. Its lanes' mirrors follow what the owners feed them. */
#pragma once

#include <sys/queue.h>

#include "proto/charter.h"
#include "proto/job_name.h"
#include "psd/job/env.h"
#include "psd/job/heritage.h"

struct replica {
    LIST_ENTRY(replica) link; /* the user's */
    const struct job_env *env;
    char job[MAX_JOB_NAME_BYTES + 1];
    uint64_t placement;
    uint32_t part, lane_count;
    bool early; /* it follows the generation before its placement's first */
    bool over;  /* its owner has let the job go */

    struct heritage heritage;
    uint64_t memory_bytes; /* without the rows */
    uint32_t feed_count;
    LIST_HEAD(, inlet) inlets;
};

/* For its first Feed, of which the charter approves. NULL with the reason for the feeder. */
struct replica *replica_create(const struct job_env *env, const struct frame *frame,
                               const Pb__Placement *placement, struct error *error);
void replica_destroy(struct replica *replica);

/* Each takes over a connection whose first frame this was. */
void replica_accept(struct replica *replica, struct channel *channel, const Pb__Feed *feed);
void replica_link(struct replica *replica, struct channel *channel, const Pb__Link *link);

/* Its placement has become the job's, so it stands at the start of a new generation. */
void replica_begin(struct replica *replica, const Pb__Placement *placement);

/* Ends its feeds, and returns whether it has everything that they ever acknowledged. */
bool replica_close(struct replica *replica);

/* After that. The caller takes the result's contents, and the replica is gone. */
struct heritage replica_bequeath(struct replica *replica);

void replica_tick(struct replica *replica, uint64_t awake_ms);

/* With its rows. */
uint64_t replica_memory_bytes(const struct replica *replica);
