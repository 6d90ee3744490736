/* The small operations that take a batch one sample at a time. */
#include "trainer/backend/cpu/kernel.h"

#include <string.h>

static bool is_backward(const struct job *job)
{
    return *(const bool *)job->context;
}

static bool spare_sample_prepare(struct cpu_op *self)
{
    self->forward.per_thread = self->bf16 ? sample_count(self->op.out) : 0;
    self->backward = self->forward;
    return true;
}

static void input_sample(const struct job *job, size_t sample, float *scratch)
{
    const struct op *op = job->op;
    size_t in = sample_count(op->in);
    size_t out = sample_count(op->out);
    const uint8_t *x = (const uint8_t *)job->buffers->x + sample * in;
    float *y = floats_target(job, job->buffers->y, sample * out, scratch);
    if (out > in)
        memset(y, 0, out * sizeof(float));
    size_t pixels = in / (size_t)op->in.c;
    for (size_t c = 0; c < (size_t)op->in.c; c++) {
        float scale = op->pixel_scale[c];
        float shift = op->pixel_shift[c];
        for (size_t i = 0; i < pixels; i++)
            y[i * (size_t)op->out.c + c] = (float)x[i * (size_t)op->in.c + c] * scale + shift;
    }
    floats_commit(job, job->buffers->y, sample * out, out, y);
}

VECTORISED static void dropout_sample(const struct job *job, size_t sample, float *scratch)
{
    const struct op_buffers *buffers = job->buffers;
    size_t count = sample_count(job->op->in);
    void *result = is_backward(job) ? buffers->dx : buffers->y;
    const float *from = floats_read(job, is_backward(job) ? buffers->dy : buffers->x,
                                    sample * count, count, scratch);
    float *to = floats_target(job, result, sample * count, scratch);
    uint32_t key = op_dropout_key(*buffers->step, job->op->salt, (uint32_t)sample);
    float rate = job->op->rate;
    float scale = 1 / (1 - rate);
#pragma omp simd
    for (int i = 0; i < (int)count; i++) {
        float scaled = from[i] * scale;
        to[i] = op_dropout_keeps(key, (uint32_t)i, rate) ? scaled : 0;
    }
    floats_commit(job, result, sample * count, count, to);
}

static void place_sample(const struct job *job, size_t sample, UNUSED float *scratch)
{
    const struct op *op = job->op;
    const struct op_buffers *buffers = job->buffers;
    bool backward = is_backward(job);
    size_t size = job->self->bf16 ? sizeof(uint16_t) : sizeof(float);
    size_t in_bytes = sample_count(op->in) * size;
    size_t out_bytes = sample_count(op->out) * size;
    size_t stride = (size_t)op->window.stride;
    size_t pixel_bytes = (size_t)op->in.c * size;
    const char *from = backward ? (const char *)buffers->dy + sample * out_bytes
                                : (const char *)buffers->x + sample * in_bytes;
    char *to = backward ? (char *)buffers->dx + sample * in_bytes
                        : (char *)buffers->y + sample * out_bytes;
    if (backward ? stride > 1 : op->fill)
        memset(to, 0, backward ? in_bytes : out_bytes);
    size_t out = (size_t)op->channel_offset * size;
    for (size_t i = 0; i < (size_t)op->out.h; i++) {
        for (size_t j = 0; j < (size_t)op->out.w; j++, out += (size_t)op->out.c * size) {
            size_t in = (i * (size_t)op->in.w + j) * stride * pixel_bytes;
            memcpy(to + (backward ? in : out), from + (backward ? out : in), pixel_bytes);
        }
    }
}

static void flatten_sample(const struct job *job, size_t sample, UNUSED float *scratch)
{
    const struct op_buffers *buffers = job->buffers;
    bool backward = is_backward(job);
    size_t count = sample_count(job->op->in);
    size_t channels = (size_t)job->op->in.c;
    size_t rows = backward ? channels : count / channels;
    size_t columns = count / rows;
    const float *from = (const float *)(backward ? buffers->dy : buffers->x) + sample * count;
    float *to = (float *)(backward ? buffers->dx : buffers->y) + sample * count;
    for (size_t column = 0; column < columns; column++) {
        for (size_t row = 0; row < rows; row++)
            to[column * rows + row] = from[row * columns + column];
    }
}

static double log_sum_exp(const float *logits, int classes)
{
    float largest = logits[0];
    for (int c = 1; c < classes; c++)
        largest = logits[c] > largest ? logits[c] : largest;
    double sum = 0;
    for (int c = 0; c < classes; c++)
        sum += expf(logits[c] - largest);
    return largest + log(sum);
}

static struct op_score score(const float *logits, int classes, int label, float smoothing)
{
    bool known = label >= 0 && label < classes;
    float own = known ? logits[label] : 0;
    double total = 0;
    int32_t rank = 0;
    for (int c = 0; c < classes; c++) {
        total += logits[c];
        rank += logits[c] > own || (logits[c] == own && c < label);
    }
    double loss =
        log_sum_exp(logits, classes) - (1.0 - smoothing) * own - smoothing * total / classes;
    return (struct op_score){(float)loss, known && !isnan(own) ? rank : INT32_MAX};
}

static void loss_sample(const struct job *job, size_t sample, UNUSED float *scratch)
{
    const struct op *op = job->op;
    int classes = op->in.c;
    int label = job->buffers->labels[sample];
    const float *logits = (const float *)job->buffers->x + sample * (size_t)classes;
    if (!is_backward(job)) {
        job->buffers->scores[sample] = score(logits, classes, label, op->smoothing);
        return;
    }
    float *dx = (float *)job->buffers->dx + sample * (size_t)classes;
    double normaliser = log_sum_exp(logits, classes);
    for (int c = 0; c < classes; c++) {
        float target = op->smoothing / (float)classes + (c == label ? 1 - op->smoothing : 0);
        dx[c] = (expf((float)(logits[c] - normaliser)) - target) / (float)op->in.n;
    }
}

static job_task *task_of(enum op_kind kind)
{
    static job_task *const tasks[] = {
        [OP_INPUT] = input_sample,     [OP_PLACE] = place_sample, [OP_FLATTEN] = flatten_sample,
        [OP_DROPOUT] = dropout_sample, [OP_LOSS] = loss_sample,
    };
    return tasks[kind];
}

static int sample_forward(const struct job *job)
{
    job_run(job, (size_t)job->op->in.n, task_of(job->op->kind), &(bool){false});
    return 0;
}

static int sample_backward(const struct job *job)
{
    job_run(job, (size_t)job->op->in.n, task_of(job->op->kind), &(bool){true});
    return 0;
}

const struct kernel sample_kernel = {
    .prepare = spare_sample_prepare,
    .forward = sample_forward,
    .backward = sample_backward,
};

const struct kernel float_sample_kernel = {
    .float_only = true,
    .forward = sample_forward,
    .backward = sample_backward,
};
