/* The operations of op.h, each as a few kernels and library calls. */
#ifndef PSD_CUDA_OPS_H
#define PSD_CUDA_OPS_H

#include "proto/base/error.h"
#include "trainer/backend/cuda/queue.h"

/* Entries of the back end's table. */
struct prepared_op *gpu_prepare(struct device *device, const struct op *op, struct op_needs *needs,
                                struct error *error);
void gpu_release(struct prepared_op *prepared);
void gpu_forward(struct stream *stream, struct prepared_op *prepared,
                 const struct op_buffers *buffers);
void gpu_backward(struct stream *stream, struct prepared_op *prepared,
                  const struct op_buffers *buffers);
void gpu_sum(struct stream *stream, const struct weighted_sum *sum);
void gpu_optimize(struct stream *stream, const struct rule_pass *pass);

/* The rest is shared among ops*.c. */

struct gpu_op {
    struct op op;
    struct gpu_traits *traits;
    bool bf16;

    /* OP_CONV only. A pass that never runs has no convolution. */
    struct conv_problem problems[CONV_PASSES];
    struct convolution *convolutions[CONV_PASSES];
};

/* The widest format for arrays whose runs of elements are all multiples of `run`. */
struct format gpu_format(const struct gpu_op *op, int run);

/* Queues a kernel with a thread for each group of `elements`. */
void queue_items(struct stream *stream, enum kernel kernel, struct format format, size_t elements,
                 const void *args);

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

gpu_op_prepare gpu_conv_prepare, gpu_dense_prepare, gpu_channelwise_prepare;
gpu_op_pass gpu_conv_forward, gpu_conv_backward, gpu_dense_forward, gpu_dense_backward;
gpu_op_pass gpu_affine_forward, gpu_norm_forward, gpu_channelwise_backward;

/* to += from, for two arrays of activations. */
void queue_add(struct stream *stream, const struct gpu_op *op, struct shape shape, void *to,
               const void *from);

#endif
