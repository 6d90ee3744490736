/* All that the operations (ops*.c) ask of a GPU. They know nothing else of CUDA, so the tests run
 * them on the host, with loops in the place of these functions. Failures stick to the device. */
#pragma once

#include "trainer/backend/cuda/conv_problem.h"
#include "trainer/backend/cuda/kernels/list.h"

/* The start of each device that the operations are given. */
struct gpu_traits {
    struct device device;
    bool plain;
    int multiprocessors;
    size_t gemm_workspace_bytes;
};

/* device.input_channel_unit: tensor cores read 16 bytes at a time. */
static inline int gpu_channel_unit(bool bf16)
{
    return bf16 ? 8 : 4;
}

/* `args` is the kernel's structure, and is read before the call returns. */
void queue_kernel(struct stream *stream, enum kernel kernel, struct format format, size_t blocks,
                  const void *args);

/* BLAS's product, in column-major order: c (m x n) = a (m x k) * b (k x n). An operand that is
 * transposed is stored with its two sizes exchanged. All are dense. */
struct gemm {
    int m, n, k;
    bool transpose_a, transpose_b;
    bool bf16, c_bf16; /* the type of a and b; that of c */
    const void *a, *b;
    void *c;
    void *workspace; /* of gemm_workspace_bytes, aligned to 256 */
};

/* The elements from one stored column to the next: BLAS's leading dimensions. */
static inline int gemm_stride_a(const struct gemm *gemm)
{
    return gemm->transpose_a ? gemm->k : gemm->m;
}

static inline int gemm_stride_b(const struct gemm *gemm)
{
    return gemm->transpose_b ? gemm->n : gemm->k;
}

void queue_gemm(struct stream *stream, const struct gemm *gemm);

/* Chooses how to solve a problem. The result belongs to the device, and lasts as long. */
struct convolution *convolution_prepare(struct device *device, const struct conv_problem *problem,
                                        size_t *workspace_bytes, struct error *error);

void queue_convolution(struct stream *stream, struct convolution *convolution,
                       const struct conv_buffers *buffers);
