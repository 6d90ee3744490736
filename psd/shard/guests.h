/* Connections that have not yet said what they are for: the handshake, and the first frame. */
#pragma once

#include <sys/queue.h>

#include "psd/job/env.h"

enum reception {
    RECEPTION_TAKEN,
    RECEPTION_WAITS,    /* until guests_resume() */
    RECEPTION_ANSWERED, /* and it stays a guest */
    RECEPTION_UNKNOWN,
};

/* The shard fills the first group. */
struct guests {
    const struct job_env *env;

    enum reception (*screen)(struct guests *guests, struct channel *channel,
                             const struct frame *frame);
    /* Takes over the channel. */
    int (*arrived)(struct guests *guests, struct channel *channel, const struct frame *frame,
                   struct error *error);

    TAILQ_HEAD(, guest) waiting; /* oldest first */
    uint32_t logged;             /* in this tick */
    uint64_t quiet_until_ms;
};

void guests_init(struct guests *guests);
void guests_accept(struct guests *guests, struct channel *channel);
void guests_resume(struct guests *guests);
void guests_tick(struct guests *guests, uint64_t awake_ms);
void guests_drop_all(struct guests *guests, const char *reason);

/* Tells of a closed connection, but not of a flood of them. With `repeats`, its client waits, and
 * so tries again and again. */
void guests_log(struct guests *guests, const char *peer, const char *reason, bool repeats);
