#include "trainer/backend/cuda/ops_linear.h"
#include "trainer/backend/cuda/ops_channelwise.h"

static struct filter_args filter_args(const struct gpu_op *self)
{
    const struct op *op = &self->op;
    if (op->kind == OP_DENSE) {
        struct shape matrix = {op->out.c, 1, 1, op->in.c};
        return (struct filter_args){.variable = matrix, .filter = matrix, .fold = 1};
    }
    return (struct filter_args){
        .variable = {op->out.c, op->window.h, op->window.w, op->filter_channels},
        .filter = self->problems[CONV_FORWARD].filter,
        .fold = self->problems[CONV_FORWARD].fold,
    };
}

/* The size of the packed filter, or 0 where the variable will do as it is. */
static size_t packed_bytes(const struct gpu_op *self)
{
    struct filter_args args = filter_args(self);
    bool same =
        !self->bf16 && args.variable.h * args.variable.w == 1 && args.variable.c == args.filter.c;
    return same ? 0 : array_bytes(self, args.filter);
}

static void *filter_in(const struct gpu_op *self, const struct op_buffers *buffers)
{
    return packed_bytes(self) ? buffers->saved : (void *)buffers->weight;
}

static void queue_pack(struct stream *stream, const struct gpu_op *self,
                       const struct op_buffers *buffers)
{
    struct filter_args args = filter_args(self);
    args.from = buffers->weight;
    args.to = buffers->saved;
    if (packed_bytes(self))
        queue_items(stream, KERNEL_pack_filter, gpu_format(self, args.filter.c),
                    shape_count(args.filter), &args);
}

static bool folds(const struct gpu_op *self)
{
    return self->problems[CONV_FORWARD].fold > 1;
}

/* A folded input lies in `saved`, behind the filter. */
static void *input_in(const struct gpu_op *self, const struct op_buffers *buffers)
{
    return folds(self) ? (char *)buffers->saved + packed_bytes(self) : (void *)buffers->x;
}

/* A backward pass whose result needs another kernel writes it to the start of the workspace. */
static size_t interim_bytes(const struct gpu_op *self, enum conv_pass pass)
{
    if (pass == CONV_BACKWARD_FILTER)
        return packed_bytes(self);
    bool adds =
        pass == CONV_BACKWARD_DATA && self->op.accumulate && !self->problems[pass].accumulate;
    return adds ? array_bytes(self, self->op.in) : 0;
}

static int prepare_pass(struct gpu_op *self, enum conv_pass pass, size_t *workspace_bytes,
                        struct error *error)
{
    struct conv_problem *problem = &self->problems[pass];
    struct device *device = &self->traits->device;
    size_t library_bytes = 0;
    *problem = conv_problem_of(&self->op, pass, self->bf16, self->traits->plain);
    self->convolutions[pass] = convolution_prepare(device, problem, &library_bytes, error);
    if (!self->convolutions[pass] && problem->accumulate) {
        problem->accumulate = false;
        self->convolutions[pass] = convolution_prepare(device, problem, &library_bytes, error);
    }
    *workspace_bytes = max_u64(*workspace_bytes, interim_bytes(self, pass) + library_bytes);
    return self->convolutions[pass] ? 0 : -1;
}

int gpu_conv_prepare(struct gpu_op *self, struct op_needs *needs, struct error *error)
{
    for (enum conv_pass pass = CONV_FORWARD; pass < CONV_PASSES; pass++) {
        size_t *workspace_bytes = pass == CONV_FORWARD ? &needs->forward_workspace_bytes
                                                       : &needs->backward_workspace_bytes;
        if (conv_has_pass(&self->op, pass) && prepare_pass(self, pass, workspace_bytes, error) < 0)
            return -1;
    }
    needs->saved_bytes = packed_bytes(self);
    if (folds(self))
        needs->saved_bytes += array_bytes(self, self->problems[CONV_FORWARD].x);
    return 0;
}

void gpu_conv_forward(struct stream *stream, const struct gpu_op *self,
                      const struct op_buffers *buffers)
{
    const struct op *op = &self->op;
    struct conv_buffers arrays = {input_in(self, buffers), filter_in(self, buffers), buffers->y,
                                  buffers->workspace};
    queue_pack(stream, self, buffers);
    if (folds(self)) {
        struct fold_args args = {op->in,     self->problems[CONV_FORWARD].x,
                                 op->window, op->filter_channels,
                                 buffers->x, arrays.x};
        queue_items(stream, KERNEL_fold, gpu_format(self, args.out.c), shape_count(args.out),
                    &args);
    }
    queue_convolution(stream, self->convolutions[CONV_FORWARD], &arrays);
}

static void *behind(void *workspace, size_t bytes)
{
    return bytes ? (char *)workspace + bytes : workspace;
}

static void queue_weight_gradient(struct stream *stream, const struct gpu_op *self,
                                  const struct op_buffers *buffers)
{
    size_t interim = interim_bytes(self, CONV_BACKWARD_FILTER);
    struct conv_buffers arrays = {input_in(self, buffers),
                                  interim ? buffers->workspace : buffers->d_weight, buffers->dy,
                                  behind(buffers->workspace, interim)};
    queue_convolution(stream, self->convolutions[CONV_BACKWARD_FILTER], &arrays);
    struct filter_args args = filter_args(self);
    args.from = arrays.filter;
    args.to = buffers->d_weight;
    if (interim)
        queue_items(stream, KERNEL_unpack_filter, gpu_format(self, 1), shape_count(args.variable),
                    &args);
}

static void queue_input_gradient(struct stream *stream, const struct gpu_op *self,
                                 const struct op_buffers *buffers)
{
    size_t interim = interim_bytes(self, CONV_BACKWARD_DATA);
    struct conv_buffers arrays = {interim ? buffers->workspace : buffers->dx,
                                  filter_in(self, buffers), buffers->dy,
                                  behind(buffers->workspace, interim)};
    queue_convolution(stream, self->convolutions[CONV_BACKWARD_DATA], &arrays);
    if (interim)
        queue_add(stream, self, self->op.in, buffers->dx, arrays.x);
}

/* dx comes last, so that the next operation finds it in the cache. */
void gpu_conv_backward(struct stream *stream, const struct gpu_op *self,
                       const struct op_buffers *buffers)
{
    if (self->op.needs_d_variables)
        queue_weight_gradient(stream, self, buffers);
    if (self->op.needs_dx)
        queue_input_gradient(stream, self, buffers);
}

int gpu_dense_prepare(struct gpu_op *self, struct op_needs *needs, UNUSED struct error *error)
{
    needs->saved_bytes = packed_bytes(self);
    needs->forward_workspace_bytes = self->traits->gemm_workspace_bytes;
    needs->backward_workspace_bytes = self->traits->gemm_workspace_bytes;
    return 0;
}

/* To BLAS, with its columns first, x is inputs x batch, y is outputs x batch, and the weight is
 * inputs x outputs. */
void gpu_dense_forward(struct stream *stream, const struct gpu_op *self,
                       const struct op_buffers *buffers)
{
    const struct op *op = &self->op;
    struct gemm y = {
        .m = op->out.c,
        .n = op->in.n,
        .k = op->in.c,
        .transpose_a = true,
        .bf16 = self->bf16,
        .c_bf16 = self->bf16,
        .a = filter_in(self, buffers),
        .b = buffers->x,
        .c = buffers->y,
        .workspace = buffers->workspace,
    };
    queue_pack(stream, self, buffers);
    queue_gemm(stream, &y);
}

void gpu_dense_backward(struct stream *stream, const struct gpu_op *self,
                        const struct op_buffers *buffers)
{
    const struct op *op = &self->op;
    struct gemm d_weight = {
        .m = op->in.c,
        .n = op->out.c,
        .k = op->in.n,
        .transpose_b = true,
        .bf16 = self->bf16,
        .a = buffers->x,
        .b = buffers->dy,
        .c = buffers->d_weight,
        .workspace = buffers->workspace,
    };
    struct gemm dx = {
        .m = op->in.c,
        .n = op->in.n,
        .k = op->out.c,
        .bf16 = self->bf16,
        .c_bf16 = self->bf16,
        .a = filter_in(self, buffers),
        .b = buffers->dy,
        .c = buffers->dx,
        .workspace = buffers->workspace,
    };
    if (op->needs_d_variables)
        queue_gemm(stream, &d_weight);
    if (op->needs_dx)
        queue_gemm(stream, &dx);
}
