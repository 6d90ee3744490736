/* Tells each worker, once a step, what kept its values or its token from it, so that it can say
 * what bounds it. This rides on frames that go to it anyway.
 *
 * A lane knows who delivered a step last. In async mode and where a lane adds in rank order, the
 * token queue knows who asked last. Being last is not being slow: on a full link somebody is. So a
 * wait is a worker's doing only as far as its own loop took longer. */
#ifndef PSD_CORE_DELAYS_H
#define PSD_CORE_DELAYS_H

#include <stdbool.h>

#include "proto/psd.pb-c.h"

#define WORKER_NAME_BYTES 80

struct peer;
struct session;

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

void delays_attach(struct peer *peer, const char *name);

/* The peer has delivered the lane's newest step in time, or leaves while it owes that. */
void delays_note_delivery(struct peer *peer, bool leaves);

/* Each returns `room` filled in, or NULL if there is nothing to tell. */
Pb__Delays *delays_of_peer(struct peer *peer, Pb__Delays *room);
Pb__Delays *delays_of_session(struct session *session, Pb__Delays *room);

/* Before the queue hears of an Ask or a Flushed. */
void delays_note_ask(struct session *session, uint64_t own_ns);

#endif
