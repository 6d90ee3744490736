/* Workers on a mirror's host. They push to a chunk's owner and take its value from here, through
 * shared memory, so the copy's bytes cross the network in place of theirs. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"
#include "psd/lane/holding.h"

/* The user fills the first group. */
struct readers {
    const struct holdings *holdings;
    const uint64_t *versions; /* by chunk */
    const struct point *reach;

    LIST_HEAD(, reader) all;
};

/* Takes over the connection, or closes it and returns false. */
bool readers_add(struct readers *readers, struct channel *channel);
void readers_close(struct readers *readers);

/* The chunk has a new version. */
void readers_offer(struct readers *readers, uint32_t index);
void readers_tick(struct readers *readers, uint64_t awake_ms, uint64_t limit_ms);
