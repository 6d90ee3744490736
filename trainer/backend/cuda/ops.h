/* The operations of op.h, each as a few kernels and library calls. */
#pragma once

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
