/* Max and average pools, a task for each image. */
#include "trainer/backend/cpu/kernel.h"

#include <string.h>

/* One output pixel and the part of the input that it covers. */
struct patch {
    struct op_span rows, columns;
    size_t output; /* the offset of the pixel in its image */
};

ALWAYS_INLINE struct patch patch_at(const struct op *op, int i, int j)
{
    const struct window *window = &op->window;
    return (struct patch){
        op_pool_span(i, window->h, window->stride, window->pad_h, op->in.h, op->out.h),
        op_pool_span(j, window->w, window->stride, window->pad_w, op->in.w, op->out.w),
        ((size_t)i * (size_t)op->out.w + (size_t)j) * (size_t)op->out.c,
    };
}

ALWAYS_INLINE size_t input_at(const struct op *op, int row, int column)
{
    return ((size_t)row * (size_t)op->in.w + (size_t)column) * (size_t)op->in.c;
}

/* Scratch holds a number for each channel, and in bf16 an input and an output image. */
static bool pool_prepare(struct cpu_op *self)
{
    const struct op *op = &self->op;
    size_t images = self->bf16 ? sample_count(op->in) + sample_count(op->out) : 0;
    self->forward.per_thread = self->backward.per_thread = (size_t)op->in.c + images;
    if (op->kind == OP_MAX_POOL && op->needs_dx)
        self->saved_bytes = shape_count(op->out);
    return true;
}

ALWAYS_INLINE void find_maxima(const struct op *op, const struct patch *patch, const float *x,
                               float *best, int32_t *winner)
{
    size_t channels = (size_t)op->in.c;
    const float *first = x + input_at(op, patch->rows.begin, patch->columns.begin);
    int32_t place = 0;
    for (int row = patch->rows.begin; row < patch->rows.end; row++) {
        for (int column = patch->columns.begin; column < patch->columns.end; column++, place++) {
            const float *pixel = x + input_at(op, row, column);
            const float *so_far = place == 0 ? first : best;
            int32_t keep = place == 0 ? 0 : -1;
#pragma omp simd
            for (size_t c = 0; c < channels; c++) {
                float value = pixel[c];
                float old = so_far[c];
                int32_t earlier = winner[c] & keep;
                bool wins = (value > old) | (isnan(value) != 0);
                best[c] = wins ? value : old;
                winner[c] = wins ? place : earlier;
            }
        }
    }
}

VECTORISED static void max_image(const struct job *job, size_t image, float *scratch)
{
    const struct op *op = job->op;
    size_t in = sample_count(op->in);
    size_t out = sample_count(op->out);
    size_t channels = (size_t)op->in.c;
    int32_t *winner = (int32_t *)scratch;
    const float *x = floats_read(job, job->buffers->x, image * in, in, scratch + channels);
    float *y = floats_target(job, job->buffers->y, image * out, scratch + channels + in);
    for (int i = 0; i < op->out.h; i++) {
        for (int j = 0; j < op->out.w; j++) {
            struct patch patch = patch_at(op, i, j);
            find_maxima(op, &patch, x, y + patch.output, winner);
            if (!op->needs_dx)
                continue;
            uint8_t *places = (uint8_t *)job->buffers->saved + image * out + patch.output;
#pragma omp simd
            for (size_t c = 0; c < channels; c++)
                places[c] = (uint8_t)winner[c];
        }
    }
    floats_commit(job, job->buffers->y, image * out, out, y);
}

ALWAYS_INLINE float share_of(const struct op *op, const struct patch *patch)
{
    int inside =
        (patch->rows.end - patch->rows.begin) * (patch->columns.end - patch->columns.begin);
    return 1.0F / (float)(op->count_padding ? op->window.h * op->window.w : inside);
}

VECTORISED static void average_image(const struct job *job, size_t image, float *scratch)
{
    const struct op *op = job->op;
    size_t in = sample_count(op->in);
    size_t out = sample_count(op->out);
    size_t channels = (size_t)op->in.c;
    const float *x = floats_read(job, job->buffers->x, image * in, in, scratch + channels);
    float *y = floats_target(job, job->buffers->y, image * out, scratch + channels + in);
    memset(y, 0, out * sizeof(float));
    for (int at = 0; at < op->out.h * op->out.w; at++) {
        struct patch patch = patch_at(op, at / op->out.w, at % op->out.w);
        float share = share_of(op, &patch);
        for (int row = patch.rows.begin; row < patch.rows.end; row++) {
            for (int column = patch.columns.begin; column < patch.columns.end; column++) {
                const float *pixel = x + input_at(op, row, column);
#pragma omp simd
                for (size_t c = 0; c < channels; c++)
                    y[patch.output + c] += share * pixel[c];
            }
        }
    }
    floats_commit(job, job->buffers->y, image * out, out, y);
}

/* Adds dy to the winners, or with none to all places alike. */
ALWAYS_INLINE void hand_back(const struct op *op, const struct patch *patch, const float *dy,
                             const int32_t *winner, float *dx)
{
    size_t channels = (size_t)op->in.c;
    float share = winner ? 1 : share_of(op, patch);
    int32_t place = 0;
    for (int row = patch->rows.begin; row < patch->rows.end; row++) {
        for (int column = patch->columns.begin; column < patch->columns.end; column++, place++) {
            float *pixel = dx + input_at(op, row, column);
#pragma omp simd
            for (size_t c = 0; c < channels; c++) {
                float gradient = share * dy[c];
                pixel[c] += !winner || winner[c] == place ? gradient : 0;
            }
        }
    }
}

VECTORISED static void backward_image(const struct job *job, size_t image, float *scratch)
{
    const struct op *op = job->op;
    size_t in = sample_count(op->in);
    size_t out = sample_count(op->out);
    size_t channels = (size_t)op->in.c;
    int32_t *winner = (int32_t *)scratch;
    const float *dy = floats_read(job, job->buffers->dy, image * out, out, scratch + channels + in);
    float *dx = floats_target(job, job->buffers->dx, image * in, scratch + channels);
    size_t cleared = 0; /* rows are cleared as they come, while they are in the cache */
    for (int i = 0; i < op->out.h; i++) {
        size_t reached = i + 1 < op->out.h ? input_at(op, patch_at(op, i, 0).rows.end, 0) : in;
        memset(dx + cleared, 0, (reached - cleared) * sizeof(float));
        cleared = reached;
        for (int j = 0; j < op->out.w; j++) {
            struct patch patch = patch_at(op, i, j);
            if (op->kind == OP_AVERAGE_POOL) {
                hand_back(op, &patch, dy + patch.output, NULL, dx);
                continue;
            }
            const uint8_t *places = (uint8_t *)job->buffers->saved + image * out + patch.output;
#pragma omp simd
            for (size_t c = 0; c < channels; c++)
                winner[c] = places[c];
            hand_back(op, &patch, dy + patch.output, winner, dx);
        }
    }
    floats_commit(job, job->buffers->dx, image * in, in, dx);
}

static int pool_forward(const struct job *job)
{
    job_run(job, (size_t)job->op->in.n, job->op->kind == OP_MAX_POOL ? max_image : average_image,
            NULL);
    return 0;
}

static int pool_backward(const struct job *job)
{
    job_run(job, (size_t)job->op->in.n, backward_image, NULL);
    return 0;
}

const struct kernel pool_kernel = {
    .prepare = pool_prepare,
    .forward = pool_forward,
    .backward = pool_backward,
};
