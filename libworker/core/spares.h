/* Data connections that are dialled ahead, while a worker still asks whether it may join. Over a
 * long link their handshakes would otherwise add three round trips. */
#pragma once

#include "libworker/core/controls.h"

struct spares {
    const struct controls *controls;
    struct spare *all; /* NULL until they are dialled */
    uint32_t count;
    uint64_t age_ms;
};

/* Dials them, once every shard has told its lanes, and closes those that no link has taken. */
void spares_poll(struct spares *spares);

/* Replaces them before a shard would tire of them. */
void spares_tick(struct spares *spares, uint64_t awake_ms);

/* A TCP connection to that shard, whose handshake may be done, or NULL. */
struct channel *spares_take(struct spares *spares, const struct remote *shard,
                            const struct channel_handler *handler, void *owner);

void spares_close(struct spares *spares);
