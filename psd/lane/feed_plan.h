/* What a job tells its lanes of a replica that they are to feed. */
#pragma once

#include "proto/layout.h"

struct feed;

enum feed_role {
    FEED_GUARD, /* to the part's copy. A chunk is pending until that has it, even if the feed breaks
                 */
    FEED_BUILD, /* to a part of the next placement, which gets the chunks little by little */
    FEED_ROLES,
};

/* One lane of a replica. */
struct feed_plan {
    enum feed_role role;
    const struct layout *layout;
    uint32_t part, lane, lane_count;
    bool synced; /* it has the chunks and rows as they are */
};
