/* A prepared operation, and what the files that queue its passes share. */
#pragma once

#include "proto/base/error.h"
#include "trainer/backend/cuda/queue.h"

struct gpu_op {
    struct op op;
    struct gpu_traits *traits;
    bool bf16;

    /* OP_CONV only. A pass that never runs has no convolution. */
    struct conv_problem problems[CONV_PASSES];
    struct convolution *convolutions[CONV_PASSES];
};

/* The widest format for arrays whose runs of elements are all multiples of `run`. */
static inline struct format gpu_format(const struct gpu_op *op, int run)
{
    int lanes = gpu_channel_unit(op->bf16);
    return (struct format){op->bf16, run % lanes == 0 && !op->traits->plain ? lanes : 1};
}

/* Queues a kernel with a thread for each group of `elements`. */
static inline void queue_items(struct stream *stream, enum kernel kernel, struct format format,
                               size_t elements, const void *args)
{
    if (elements)
        queue_kernel(stream, kernel, format, divide_up(elements / format.lanes, BLOCK_THREADS),
                     args);
}

/* Where the next piece of a buffer starts, after one of this many bytes. */
static inline size_t piece_bytes(size_t bytes)
{
    return round_up(bytes, 256);
}

static inline size_t array_bytes(const struct gpu_op *op, struct shape shape)
{
    return piece_bytes(shape_count(shape) * (op->bf16 ? 2 : 4));
}

typedef int gpu_op_prepare(struct gpu_op *op, struct op_needs *needs, struct error *error);
typedef void gpu_op_pass(struct stream *stream, const struct gpu_op *op,
                         const struct op_buffers *buffers);
