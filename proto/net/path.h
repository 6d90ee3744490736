/* The way to a peer on another host. This measures it for the cores, and keeps TCP's congestion
 * window through a pause, so that the next step fills a long link from its first byte. */
#pragma once

#include "proto/channel.h"

/* Little waits in the kernel, so that an urgent chunk can overtake. Within a host, that would only
 * cost wake-ups. */
#define UNSENT_BYTES (256 * KIB)

/* What a channel says of its rate until that is measured. */
#define UNKNOWN_BYTES_PER_MS 1

/* Twice this is under the shortest retransmission timeout. */
#define PATH_TICK_MS 80

/* Zeros for a connection within the host, for which the calls do nothing. */
struct path {
    struct channel *channel;
    int fd;
    bool needs_ticks, held, paced;
    int unsent_mark;               /* unless it is held */
    uint32_t idle_ms;              /* since more than a heartbeat was written */
    uint64_t acked_bytes, busy_us; /* at the last sample */
    uint64_t held_at_busy_us;
};

/* Of a TCP socket that is connected. */
void path_open(struct path *path, int fd, struct channel *channel);

/* Of one that carries no more frames. */
void path_close(struct path *path);

/* These surround each write to it. `output` is what its channel has to send. */
void path_before_write(struct path *path, struct spans output);
void path_after_write(struct path *path);

/* Has the kernel take little more than this that it cannot send yet, and at most UNSENT_BYTES. */
void path_limit_unsent(struct path *path, size_t bytes);

void path_tick(struct path *path);
