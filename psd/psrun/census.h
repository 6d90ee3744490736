/* Whether the shards go on without those that psrun has lost. Only their set knows: it alone can
 * tell the side of a partition that may go on. So this asks the others, in turn. */
#pragma once

#include "psd/psrun/deal.h"
#include "psd/psrun/probe.h"

struct census {
    /* Set by the owner, but for the address. */
    struct probe_target shard;
    const struct deal *deal;

    bool sound;           /* every part of every job has an owner that answers */
    uint64_t doubted_ms;  /* unless 0: since then that is in doubt, */
    struct error trouble; /* for this reason */

    struct probe probe;
    int asked, strangers;        /* the last shard, and how many in a row were in no set */
    char vacancy[ADDRESS_BYTES]; /* where a part waits for a shard that will never return */
    uint64_t asked_ms, reminded_ms;
};

/* A shard has been marked as lost in the deal. */
void census_doubt(struct census *census);

/* Several times a second. Fails once the job cannot go on. */
int census_tick(struct census *census, struct error *error);
