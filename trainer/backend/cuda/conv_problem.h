/* A convolution as the back end puts it to cuDNN. */
#pragma once

#include "trainer/backend/op.h"

enum conv_pass {
    CONV_FORWARD,         /* writes y */
    CONV_BACKWARD_DATA,   /* writes x */
    CONV_BACKWARD_FILTER, /* writes the filter */
    CONV_PASSES,
};

/* The three arrays are dense NHWC, of one type, and aligned to 16 bytes. The filter's n is y's c.
 * The structure has no padding, so memcmp() compares two problems. */
struct conv_problem {
    struct shape x, filter, y;
    int stride, pad_h, pad_w;
    int fold;       /* x is the operation's input folded by this much: see kernels/layout.h */
    int bf16;       /* else fp32 */
    int pass;       /* enum conv_pass */
    int accumulate; /* the pass adds to what it writes */
};

struct conv_buffers {
    void *x, *filter, *y, *workspace;
};

/* The problem for one pass of an OP_CONV. A plain one neither folds nor accumulates. */
struct conv_problem conv_problem_of(const struct op *op, enum conv_pass pass, bool bf16,
                                    bool plain);

/* Whether the operation ever runs the pass. */
bool conv_has_pass(const struct op *op, enum conv_pass pass);
