/* A chunk's value as workers see it, which is all that a wire format keeps of a chunk. It follows
 * from the values that the chunk has had since shown_restart(), whoever reads it and however.
 *
 * A byte is too coarse for a value, and will do for its change. So with int8 the workers hold
 * floats that follow the value, each step by the rounded difference, and what one step rounds away
 * is part of the next. */
#pragma once

#include <stdint.h>

#include "proto/wire.h"

struct shown {
    const struct wire *wire; /* of `whole` */
    void *whole;             /* the value itself, if workers see that */
    void *change;            /* from the last edition, as int8. NULL with other formats */
    uint64_t edition;        /* never 0. One that no change leads to skips a number */
};

/* What a worker is sent. */
struct view {
    enum value_form form;
    const void *bytes;
    size_t size_bytes;
};

/* What a chunk needs beside its value, if that travels as `wire`. */
size_t shown_room_bytes(const struct wire *wire, size_t count);
void shown_init(struct shown *shown, const struct wire *wire, float *value, size_t count,
                uint8_t *room);

/* After the value was overwritten, and after a step. The step has written `whole` if that is bf16.
 */
void shown_restart(struct shown *shown, const float *value, size_t count);
void shown_step(struct shown *shown, const float *value, size_t count);

/* For a worker that holds that edition, or none if 0. */
struct view shown_view(const struct shown *shown, size_t count, uint64_t edition);
