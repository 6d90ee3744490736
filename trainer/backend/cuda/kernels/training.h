/* Dropout, the loss, sums of gradients and the optimizer. */
#pragma once

#include "trainer/backend/backend.h"
#include "trainer/backend/cuda/kernels/thread.h"

/* Both directions are the same. */
struct dropout_args {
    uint32_t samples, sample_elements, salt;
    float rate;
    const struct op_step *step;
    const void *from;
    void *to;
};

KERNEL_CODE void dropout_body(const struct dropout_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t), groups = a->sample_elements / f.lanes;
    if (at >= a->samples * groups)
        return;
    struct group x = load_group(a->from, at, f);
    uint32_t key = op_dropout_key(*a->step, a->salt, at / groups), first = at % groups * f.lanes;
    float y[MAX_LANES] = {0}, scale = 1 / (1 - a->rate);
    EACH_LANE(i, f)
        y[i] = op_dropout_keeps(key, first + i, a->rate) ? lane(x, i, f) * scale : 0;
    store_group(a->to, at, y, f);
}

/* softmax(x) = exp(x - largest) / sum */
struct softmax {
    float largest, sum;
};

struct loss_args {
    uint32_t samples, classes;
    float smoothing;
    const void *x;
    const int32_t *labels;
    struct softmax *softmax; /* one for each sample, from forward to backward; or NULL */
    struct op_score *scores;
    void *dx;
};

/* The block's memory has a float for each thread in each of these rows. */
enum {
    LOSS_LARGEST = 0 * BLOCK_THREADS,
    LOSS_EXPONENTIALS = 1 * BLOCK_THREADS,
    LOSS_LOGITS = 2 * BLOCK_THREADS,
    LOSS_RANK = 3 * BLOCK_THREADS,
    LOSS_SHARED_FLOATS = 4 * BLOCK_THREADS,
};

KERNEL_CODE float largest_of_block(const float *shared)
{
    float largest = -INFINITY;
    for (int i = 0; i < BLOCK_THREADS; i++)
        largest = fmaxf(largest, shared[LOSS_LARGEST + i]);
    return largest;
}

KERNEL_CODE float sum_of_block(const float *shared, int row)
{
    float sum = 0;
    for (int i = 0; i < BLOCK_THREADS; i++)
        sum += shared[row + i];
    return sum;
}

/* A block for each sample, in three phases: the largest logit, the sums, and the score. */
KERNEL_CODE void loss_body(const struct loss_args *a, struct thread t, struct format f)
{
    uint32_t row = t.block * a->classes, label = (uint32_t)a->labels[t.block];
    float own = label < a->classes ? load_element(a->x, row + label, f) : NAN;
    if (t.phase == 0) {
        float largest = -INFINITY;
        for (uint32_t c = t.index; c < a->classes; c += BLOCK_THREADS)
            largest = fmaxf(largest, load_element(a->x, row + c, f));
        t.shared[LOSS_LARGEST + t.index] = largest;
    } else if (t.phase == 1) {
        float largest = largest_of_block(t.shared), exponentials = 0, logits = 0, rank = 0;
        for (uint32_t c = t.index; c < a->classes; c += BLOCK_THREADS) {
            float x = load_element(a->x, row + c, f);
            exponentials += expf(x - largest);
            logits += x - largest;
            rank += x > own || (x == own && c < label) ? 1 : 0;
        }
        t.shared[LOSS_EXPONENTIALS + t.index] = exponentials;
        t.shared[LOSS_LOGITS + t.index] = logits;
        t.shared[LOSS_RANK + t.index] = rank;
    } else if (t.index == 0) {
        struct softmax softmax = {largest_of_block(t.shared),
                                  sum_of_block(t.shared, LOSS_EXPONENTIALS)};
        float logit = label < a->classes ? own : 0;
        float loss = logf(softmax.sum) - (1 - a->smoothing) * (logit - softmax.largest);
        if (a->smoothing != 0)
            loss -= a->smoothing * sum_of_block(t.shared, LOSS_LOGITS) / (float)a->classes;
        a->scores[t.block].loss = loss;
        a->scores[t.block].rank =
            isnan(own) ? INT32_MAX : (int32_t)sum_of_block(t.shared, LOSS_RANK);
        if (a->softmax)
            a->softmax[t.block] = softmax;
    }
}

KERNEL_CODE void loss_gradient_body(const struct loss_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t), sample = at / a->classes;
    if (sample >= a->samples)
        return;
    struct softmax softmax = a->softmax[sample];
    float target = a->smoothing / (float)a->classes;
    if (at % a->classes == (uint32_t)a->labels[sample])
        target += 1 - a->smoothing;
    float probability = expf(load_element(a->x, at, f) - softmax.largest) / softmax.sum;
    store_element(a->dx, at, (probability - target) / (float)a->samples, f);
}

/* The count is a multiple of the lanes. Terms on other GPUs are read in place. */
KERNEL_CODE void sum_body(const struct weighted_sum *a, struct thread t, struct format f)
{
    size_t at = (size_t)t.block * BLOCK_THREADS + t.index;
    if (at >= a->count / f.lanes)
        return;
    float sum[MAX_LANES] = {0};
    UNROLLED
    for (int term = 0; term < BACKEND_MAX_TERMS; term++) {
        if (term < a->terms) {
            struct group from = load_group(a->from[term], at, f);
            EACH_LANE(i, f)
                sum[i] += a->weights[term] * lane(from, i, f);
        }
    }
    store_group(a->to, at, sum, f);
}

KERNEL_CODE void optimize_body(const struct rule_pass *a, struct thread t, struct format f)
{
    (void)f;
    size_t at = (size_t)t.block * BLOCK_THREADS + t.index;
    if (at >= a->count)
        return;
    float first = a->first ? a->first[at] : 0, second = a->second ? a->second[at] : 0;
    a->value[at] = rule_apply(&a->rule, a->value[at], a->gradient[at], &first, &second);
    if (a->first)
        a->first[at] = first;
    if (a->second)
        a->second[at] = second;
}
