/* The formats in which gradients and values cross the network. A new one is a row of the table in
 * wire.c. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The numbers are those of libworker.h, and are stored in checkpoints as Job.wire. */
enum wire_kind {
    WIRE_FP32,
    WIRE_BF16,
    WIRE_INT8,
    WIRE_KINDS,
};

/* How a Values frame brings a chunk. */
enum value_form {
    VALUE_WHOLE,  /* as floats, where the wire is int8 */
    VALUE_SAME,   /* the worker has it already */
    VALUE_CHANGE, /* int8, to be added to what the worker has */
};

/* Each function takes one chunk of `count` elements. Its two arrays do not overlap. */
struct wire {
    const char *name;
    bool exact; /* its bytes are the floats, which can be sent from and received where they lie */

    /* With padding, so that a float may follow. Never more than the floats take. */
    size_t (*size_bytes)(size_t count);
    void (*encode)(void *to, const float *from, size_t count); /* writes the padding too */
    void (*decode)(float *to, const void *from, size_t count);
};

/* A job's trained variables travel in `wires[spec->wire]`; see chunk_wire(). */
extern const struct wire wires[WIRE_KINDS];
