/* The kernels that leave their arithmetic to oneDNN: any dense layer and any convolution. */
#include "trainer/backend/cpu/kernel.h"
#include "trainer/backend/cpu/onednn.h"

#include <stdlib.h>

#define ADD_FLOATS 8192

static int dense_forward(const struct job *job)
{
    const struct op *op = job->op;
    const struct op_buffers *buffers = job->buffers;
    struct matrices to_output = {buffers->y, buffers->x, buffers->weight, false,
                                 true,       op->in.n,   op->out.c,       op->in.c};
    return onednn_multiply(&to_output, job->self->threads, job->error);
}

static int dense_backward(const struct job *job)
{
    const struct op *op = job->op;
    const struct op_buffers *buffers = job->buffers;
    struct matrices to_input = {buffers->dx, buffers->dy, buffers->weight, false,
                                false,       op->in.n,    op->in.c,        op->out.c};
    struct matrices to_weights = {buffers->d_weight, buffers->dy, buffers->x, true, false,
                                  op->out.c,         op->in.c,    op->in.n};
    if (op->needs_dx && onednn_multiply(&to_input, job->self->threads, job->error) < 0)
        return -1;
    return op->needs_d_variables ? onednn_multiply(&to_weights, job->self->threads, job->error) : 0;
}

const struct kernel onednn_dense_kernel = {
    .float_only = true,
    .forward = dense_forward,
    .backward = dense_backward,
};

struct passes {
    struct onednn_conv *forward, *to_input, *to_weights;
};

static void conv_release(void *state)
{
    struct passes *passes = state;
    onednn_conv_destroy(passes->forward);
    onednn_conv_destroy(passes->to_input);
    onednn_conv_destroy(passes->to_weights);
    free(passes);
}

/* oneDNN cannot add to dx, so what is to be added goes to the start of the workspace first. */
static size_t addend_floats(const struct cpu_op *self)
{
    return self->op.accumulate ? round_up(shape_count(self->op.in), 128) / (self->bf16 ? 2 : 1) : 0;
}

static bool conv_prepare(struct cpu_op *self)
{
    const struct op *op = &self->op;
    struct passes *passes = calloc(1, sizeof(*passes));
    if (!passes)
        return false;
    size_t bytes[3] = {0};
    passes->forward = onednn_conv_create(op, CONV_FORWARD, self->bf16, &bytes[0]);
    if (op->needs_dx)
        passes->to_input = onednn_conv_create(op, CONV_TO_INPUT, self->bf16, &bytes[1]);
    if (op->needs_d_variables)
        passes->to_weights = onednn_conv_create(op, CONV_TO_WEIGHTS, self->bf16, &bytes[2]);
    if (!passes->forward || (op->needs_dx && !passes->to_input) ||
        (op->needs_d_variables && !passes->to_weights)) {
        conv_release(passes);
        return false;
    }
    self->state = passes;
    self->forward.shared = divide_up(bytes[0], sizeof(float));
    self->backward.shared = max_u64(addend_floats(self) + divide_up(bytes[1], sizeof(float)),
                                    divide_up(bytes[2], sizeof(float)));
    self->backward.per_thread = (size_t)2 * ADD_FLOATS;
    return true;
}

static int conv_forward(const struct job *job)
{
    const struct passes *passes = job->self->state;
    const struct op_buffers *buffers = job->buffers;
    return onednn_conv_run(passes->forward, buffers->x, buffers->weight, buffers->y, job->shared,
                           job->error);
}

VECTORISED static void add_to_dx(const struct job *job, size_t index, float *scratch)
{
    void *dx = job->buffers->dx;
    size_t at = index * ADD_FLOATS;
    size_t count = min_u64(ADD_FLOATS, shape_count(job->op->in) - at);
    const float *addend = floats_read(job, job->shared, at, count, scratch + ADD_FLOATS);
    float *sum = floats_target(job, dx, at, scratch);
    (void)floats_read(job, dx, at, count, scratch);
    for (size_t i = 0; i < count; i++)
        sum[i] += addend[i];
    floats_commit(job, dx, at, count, sum);
}

static int conv_backward(const struct job *job)
{
    const struct op *op = job->op;
    const struct passes *passes = job->self->state;
    const struct op_buffers *buffers = job->buffers;
    if (op->needs_dx &&
        onednn_conv_run(passes->to_input, op->accumulate ? job->shared : buffers->dx,
                        buffers->weight, buffers->dy, job->shared + addend_floats(job->self),
                        job->error) < 0)
        return -1;
    if (op->accumulate)
        job_run(job, divide_up(shape_count(op->in), ADD_FLOATS), add_to_dx, NULL);
    if (!op->needs_d_variables)
        return 0;
    return onednn_conv_run(passes->to_weights, buffers->x, buffers->d_weight, buffers->dy,
                           job->shared, job->error);
}

const struct kernel onednn_conv_kernel = {
    .prepare = conv_prepare,
    .release = conv_release,
    .forward = conv_forward,
    .backward = conv_backward,
};
