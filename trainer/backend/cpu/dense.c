/* Dense layers by our own product. The weights outweigh a batch, so each pass goes over them once,
 * in the order in which they lie, and rearranges only the activations. */
#include "trainer/backend/cpu/simd.h"
#include "trainer/backend/cpu/split.h"

#include <string.h>

#define BLOCK_OUTPUTS 24
#define STRIP_COLUMNS 256
#define STRIP_DEPTH 128

/* x goes to job.shared turned over: [panel of samples][input][PANEL]. */
static void turn_samples(const struct job *job, size_t panel, UNUSED float *scratch)
{
    size_t inputs = (size_t)job->op->in.c;
    struct range samples = range_at((size_t)job->op->in.n, PANEL, panel);
    const float *x = (const float *)job->buffers->x + samples.begin * inputs;
    float *to = job->shared + samples.begin * inputs;
    for (size_t input = 0; input < inputs; input++) {
        for (size_t i = 0; i < PANEL; i++)
            to[input * PANEL + i] = i < samples.count ? x[i * inputs + input] : 0;
    }
}

static void forward_outputs(const struct job *job, size_t index, float *scratch)
{
    size_t samples = (size_t)job->op->in.n;
    size_t inputs = (size_t)job->op->in.c;
    size_t width = (size_t)job->op->out.c;
    struct range outputs = range_at(width, BLOCK_OUTPUTS, index);
    struct product product = {
        .a = job->buffers->weight + outputs.begin * inputs,
        .a_row = inputs,
        .a_step = 1,
        .b = job->shared,
        .b_panel = inputs * PANEL,
        .b_step = PANEL,
        .c_row = spread_stride(samples),
        .rows = outputs.count,
        .panels = divide_up(samples, PANEL),
        .depth = inputs,
    };
    product.c = scratch;
    simd_best()->multiply(&product);
    float *y = (float *)job->buffers->y + outputs.begin;
    for (size_t sample = 0; sample < samples; sample++) {
        for (size_t i = 0; i < outputs.count; i++)
            y[sample * width + i] = scratch[i * product.c_row + sample];
    }
}

static int dense_forward(const struct job *job)
{
    job_run(job, divide_up((size_t)job->op->in.n, PANEL), turn_samples, NULL);
    job_run(job, divide_up((size_t)job->op->out.c, BLOCK_OUTPUTS), forward_outputs, NULL);
    return 0;
}

/* A strip of columns of job.context, a product whose b and c have a column for each input. */
VECTORISED static void multiply_strip(const struct job *job, size_t index, float *scratch)
{
    const struct product *whole = job->context;
    size_t inputs = (size_t)job->op->in.c;
    struct range columns = range_at(inputs, whole->panels * PANEL, index);
    struct product part = *whole;
    part.b = scratch;
    part.b_panel = (STRIP_DEPTH + 1) * PANEL;
    part.b_step = PANEL;
    part.c += columns.begin;
    part.c_row = inputs;
    part.panels = columns.count / PANEL;
    for (size_t done = 0; done < whole->depth; done += STRIP_DEPTH) {
        part.a = whole->a + done * whole->a_step;
        part.depth = min_u64(STRIP_DEPTH, whole->depth - done);
        part.accumulate = done > 0;
        for (size_t k = 0; k < part.depth; k++) {
            const float *row = whole->b + (done + k) * inputs + columns.begin;
            for (size_t panel = 0; panel < part.panels; panel++)
                memcpy(scratch + panel * part.b_panel + k * PANEL, row + panel * PANEL,
                       PANEL * sizeof(float));
        }
        for (size_t row = 0; row < whole->rows; row += BLOCK_OUTPUTS) {
            struct product block = part;
            block.a += row * part.a_row;
            block.c += row * inputs;
            block.rows = min_u64(BLOCK_OUTPUTS, whole->rows - row);
            simd_best()->multiply(&block);
        }
    }
}

static int dense_backward(const struct job *job)
{
    const struct op_buffers *buffers = job->buffers;
    size_t samples = (size_t)job->op->in.n;
    size_t outputs = (size_t)job->op->out.c;
    size_t strip = even_size((size_t)job->op->in.c, STRIP_COLUMNS, PANEL, job->self->threads);
    size_t strips = divide_up((size_t)job->op->in.c, strip);
    struct product to_input = {
        .a = buffers->dy,
        .a_row = outputs,
        .a_step = 1,
        .b = buffers->weight,
        .c = buffers->dx,
        .rows = samples,
        .panels = strip / PANEL,
        .depth = outputs,
    };
    struct product to_weights = {
        .a = buffers->dy,
        .a_row = 1,
        .a_step = outputs,
        .b = buffers->x,
        .c = buffers->d_weight,
        .rows = outputs,
        .panels = strip / PANEL,
        .depth = samples,
    };
    if (job->op->needs_dx)
        job_run(job, strips, multiply_strip, &to_input);
    if (job->op->needs_d_variables)
        job_run(job, strips, multiply_strip, &to_weights);
    return 0;
}

static bool dense_prepare(struct cpu_op *self)
{
    size_t samples = (size_t)self->op.in.n;
    self->forward = (struct space){round_up(samples, PANEL) * (size_t)self->op.in.c,
                                   BLOCK_OUTPUTS * spread_stride(samples)};
    self->backward.per_thread = STRIP_COLUMNS * (STRIP_DEPTH + 1);
    return simd_best() && self->op.in.c % PANEL == 0;
}

const struct kernel dense_kernel = {
    .float_only = true,
    .prepare = dense_prepare,
    .forward = dense_forward,
    .backward = dense_backward,
};
