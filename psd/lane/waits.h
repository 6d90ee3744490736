/* Tells each worker, once a step, what kept its values or its token from it, so that it can say
 * what bounds it. This rides on frames that go to it anyway.
 *
 * A lane knows who delivered a step last. In async mode and where a lane adds in rank order, the
 * token queue knows who asked last. Being last is not being slow: on a full link somebody is. So a
 * wait is a worker's doing only as far as its own loop took longer. */
#ifndef PSD_LANE_WAITS_H
#define PSD_LANE_WAITS_H

#include <stdbool.h>

#include "proto/psd.pb-c.h"

#define WORKER_NAME_BYTES 80

/* The latest worker to deliver a step, or to ask after it. */
struct arrival {
    uint32_t worker;
    char name[WORKER_NAME_BYTES];
    uint64_t next_step, at_ns, own_ns;
};

/* What a worker has not been told yet. */
struct delays {
    bool due;
    uint64_t held_ns, crossing_ns, alone_ns, holding_ns; /* as in Delays */
    uint64_t own_ns;                                     /* as it last said */
    uint64_t told_busy_ns;                               /* a lane's only */
    uint64_t asked_ns, told_waited_ns;                   /* the queue's only */
};

void arrival_note(struct arrival *arrival, uint32_t worker, const char name[WORKER_NAME_BYTES],
                  uint64_t next_step, uint64_t at_ns, uint64_t own_ns);

/* The part of a wait that the last worker's own loop explains. */
uint64_t delays_slower_ns(const struct arrival *last, const struct delays *waiter,
                          uint64_t wait_ns);

/* Fills in `room`, which it returns, and starts the account anew. */
Pb__Delays *delays_tell(struct delays *delays, struct arrival *last, Pb__Delays *room);

#endif
