/* The frames of the hot path on one connection: Work in, and Values out. */
#pragma once

#include "psd/lane/slot.h"

struct work_stream {
    struct slots *slots;
    struct peer *peer;
    uint32_t taken; /* pushes of a frame whose rest was put off */
};

/* As a channel's `route` and `receive`. */
void *work_route(struct work_stream *stream, const struct frame *frame, struct error *error);
int work_receive(struct work_stream *stream, const struct frame *frame, struct error *error);

/* After peer_begin_frame(). Returns false if no value is due. */
bool work_send_values(struct work_stream *stream);
