/* All that we use of oneDNN, the same for its versions 2 and 3. Its work runs on the team that
 * threads_use() has set, which must be the same when a convolution is made and when it runs. */
#pragma once

#include "proto/base/error.h"
#include "trainer/backend/op.h"

enum isa {
    ISA_AVX2,
    ISA_AVX512,
    ISA_BF16, /* AVX-512 BF16 */
};

/* Whether the processor has these instructions, and ONEDNN_MAX_CPU_ISA allows them. */
bool onednn_has(enum isa isa);

/* c (rows x columns) = a * b, all dense and row-major. A transposed one is stored turned over. */
struct matrices {
    float *c;
    const float *a, *b;
    bool transpose_a, transpose_b;
    int rows, columns, depth;
};

int onednn_multiply(const struct matrices *matrices, int threads, struct error *error);

enum conv_pass {
    CONV_FORWARD,    /* reads x and weight, writes y */
    CONV_TO_INPUT,   /* reads y and weight, writes x */
    CONV_TO_WEIGHTS, /* reads x and y, writes weight */
};

struct onednn_conv;

/* NULL if oneDNN has no such convolution. */
struct onednn_conv *onednn_conv_create(const struct op *op, enum conv_pass pass, bool bf16,
                                       size_t *workspace_bytes);
void onednn_conv_destroy(struct onednn_conv *conv); /* accepts NULL */
int onednn_conv_run(struct onednn_conv *conv, const void *x, const float *weight, const void *y,
                    void *workspace, struct error *error);
