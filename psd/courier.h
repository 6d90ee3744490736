/* What both ends of a deposit share: a connection on the control loop, one piece of file work at a
 * time in libuv's pool, heartbeats, and the end of every wait. */
#pragma once

#include "proto/net/net.h"

struct courier;

/* All but `work` run on the loop. */
struct courier_hooks {
    void (*opened)(struct courier *courier); /* may be NULL */

    /* As a channel's handler has them. Frames wait while there is work, and heartbeats stay here.
     */
    int (*receive)(struct courier *courier, const struct frame *frame, struct error *error);
    void (*drained)(struct courier *courier); /* may be NULL */

    int (*work)(struct courier *courier, struct error *error);
    void (*worked)(struct courier *courier); /* unless that failed. The channel may have gone */

    /* Optional. Every few seconds in which nothing has moved. */
    void (*stalled)(struct courier *courier);

    void (*clean_up)(struct courier *courier); /* optional, and in the pool */

    /* The last call, which may free it. `failure` is NULL after courier_finish(). */
    void (*ended)(struct courier *courier, const char *failure);
};

struct courier {
    const struct courier_hooks *hooks;
    struct net *net;
    uint32_t timeout_ms;

    struct channel *channel; /* NULL once it is ending */
    uv_timer_t tick;
    uv_work_t request;
    bool works, work_failed;
    uint64_t still_ms; /* since a frame or a piece of work was done */
    struct error work_failure, failure;
};

/* The caller has set the first three, and zeroed the rest. */
void courier_dial(struct courier *courier, struct channel *channel, struct secret *secret);
void courier_adopt(struct courier *courier, struct channel *channel);

void courier_work(struct courier *courier);

/* Each closes the connection. A failure is told to the other end. */
void courier_finish(struct courier *courier);
void courier_fail(struct courier *courier, const char *reason);
