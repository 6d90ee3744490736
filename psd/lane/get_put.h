/* Get and Put on one connection: a worker reads a chunk's optimizer state, or overwrites the chunk
 * before its first update. Neither is on the hot path. */
#pragma once

#include "psd/lane/slot.h"

struct get_put {
    struct slots *slots;
    struct peer *peer;
    struct bitset gets; /* chunks whose state it has asked for */
    float *put;         /* receives the payload of a Put */
};

/* Returns false when out of memory. */
bool get_put_init(struct get_put *stream, struct slots *slots, struct peer *peer);
void get_put_free(struct get_put *stream);

/* As a channel's `route` for a Put, and its `receive` for both. */
void *get_put_route(struct get_put *stream, const struct frame *frame, struct error *error);
int get_put_receive(struct get_put *stream, const struct frame *frame, struct error *error);

/* After peer_begin_frame(): answers a Get, if one waits. */
void get_put_send(struct get_put *stream);
