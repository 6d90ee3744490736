/* Pooling, with a thread for each group of the result. Backward gathers from the windows that
 * cover a place, so it needs neither atomics nor a cleared dx. */
#pragma once

#include "trainer/backend/cuda/kernels/thread.h"

struct pool_args {
    struct shape in, out;
    struct window window;
    bool count_padding;
    const void *from; /* x, or dy */
    void *to;         /* y, or dx */
    void *winners;    /* of max pooling: a byte for each output; forward accepts NULL */
};

struct area {
    struct op_span rows, columns;
};

KERNEL_CODE struct area inputs_of(const struct pool_args *a, int h, int w)
{
    struct window k = a->window;
    struct area area;
    area.rows = op_pool_span(h, k.h, k.stride, k.pad_h, a->in.h, a->out.h);
    area.columns = op_pool_span(w, k.w, k.stride, k.pad_w, a->in.w, a->out.w);
    return area;
}

/* The inverse of op_pool_span(): the outputs that cover input `at`. */
KERNEL_CODE struct op_span covering_span(int at, int size, int stride, int pad, int in, int out)
{
    if (!size) /* adaptive spans are their own inverse, with the two sizes exchanged */
        return op_pool_span(at, 0, 0, 0, out, in);
    struct op_span span;
    span.begin = at + pad < size ? 0 : (at + pad - size) / stride + 1;
    span.end = (at + pad) / stride + 1;
    span.end = span.end > out ? out : span.end;
    return span;
}

KERNEL_CODE struct area outputs_of(const struct pool_args *a, int h, int w)
{
    struct window k = a->window;
    struct area area;
    area.rows = covering_span(h, k.h, k.stride, k.pad_h, a->in.h, a->out.h);
    area.columns = covering_span(w, k.w, k.stride, k.pad_w, a->in.w, a->out.w);
    return area;
}

/* The number of input (h, w) within the window of output (out_h, out_w). */
KERNEL_CODE uint32_t window_place(struct window k, int h, int w, int out_h, int out_w)
{
    return (h + k.pad_h - out_h * k.stride) * k.w + w + k.pad_w - out_w * k.stride;
}

KERNEL_CODE void store_bytes(void *array, uint32_t at, uint64_t bytes, struct format f)
{
    if (f.lanes == 8)
        ((uint64_t *)array)[at] = bytes;
    else if (f.lanes == 4)
        ((uint32_t *)array)[at] = (uint32_t)bytes;
    else
        ((uint8_t *)array)[at] = (uint8_t)bytes;
}

KERNEL_CODE uint64_t load_bytes(const void *array, uint32_t at, struct format f)
{
    if (f.lanes == 8)
        return ((const uint64_t *)array)[at];
    return f.lanes == 4 ? ((const uint32_t *)array)[at] : ((const uint8_t *)array)[at];
}

KERNEL_CODE void max_pool_body(const struct pool_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->out, f))
        return;
    struct position p = position_of(at, a->out, f);
    struct area area = inputs_of(a, p.h, p.w);
    float best[MAX_LANES] = {0};
    uint32_t winner[MAX_LANES] = {0};
    EACH_LANE(i, f) {
        best[i] = -INFINITY;
        winner[i] = window_place(a->window, area.rows.begin, area.columns.begin, p.h, p.w);
    }
    for (int h = area.rows.begin; h < area.rows.end; h++) {
        for (int w = area.columns.begin; w < area.columns.end; w++) {
            struct group x = load_group(a->from, group_at(a->in, p.n, h, w, p.group, f), f);
            uint32_t place = window_place(a->window, h, w, p.h, p.w);
            EACH_LANE(i, f) {
                float value = lane(x, i, f);
                bool wins = value > best[i] || isnan(value);
                best[i] = wins ? value : best[i];
                winner[i] = wins ? place : winner[i];
            }
        }
    }
    store_group(a->to, at, best, f);
    uint64_t bytes = 0;
    EACH_LANE(i, f)
        bytes |= (uint64_t)winner[i] << 8 * i;
    if (a->winners)
        store_bytes(a->winners, at, bytes, f);
}

KERNEL_CODE void max_unpool_body(const struct pool_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->in, f))
        return;
    struct position p = position_of(at, a->in, f);
    struct area area = outputs_of(a, p.h, p.w);
    float sum[MAX_LANES] = {0};
    for (int h = area.rows.begin; h < area.rows.end; h++) {
        for (int w = area.columns.begin; w < area.columns.end; w++) {
            uint32_t from = group_at(a->out, p.n, h, w, p.group, f);
            uint32_t place = window_place(a->window, p.h, p.w, h, w);
            struct group dy = load_group(a->from, from, f);
            uint64_t winners = load_bytes(a->winners, from, f);
            EACH_LANE(i, f)
                sum[i] += (uint8_t)(winners >> 8 * i) == place ? lane(dy, i, f) : 0;
        }
    }
    store_group(a->to, at, sum, f);
}

/* The weight of each input in the average of output (h, w). */
KERNEL_CODE float average_weight(const struct pool_args *a, int h, int w)
{
    if (a->count_padding && a->window.h)
        return 1 / (float)(a->window.h * a->window.w);
    struct area area = inputs_of(a, h, w);
    int places = (area.rows.end - area.rows.begin) * (area.columns.end - area.columns.begin);
    return 1 / (float)places;
}

KERNEL_CODE void average_pool_body(const struct pool_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->out, f))
        return;
    struct position p = position_of(at, a->out, f);
    struct area area = inputs_of(a, p.h, p.w);
    float sum[MAX_LANES] = {0}, weight = average_weight(a, p.h, p.w);
    for (int h = area.rows.begin; h < area.rows.end; h++) {
        for (int w = area.columns.begin; w < area.columns.end; w++) {
            struct group x = load_group(a->from, group_at(a->in, p.n, h, w, p.group, f), f);
            EACH_LANE(i, f)
                sum[i] += lane(x, i, f) * weight;
        }
    }
    store_group(a->to, at, sum, f);
}

KERNEL_CODE void average_unpool_body(const struct pool_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->in, f))
        return;
    struct position p = position_of(at, a->in, f);
    struct area area = outputs_of(a, p.h, p.w);
    float sum[MAX_LANES] = {0};
    for (int h = area.rows.begin; h < area.rows.end; h++) {
        for (int w = area.columns.begin; w < area.columns.end; w++) {
            struct group dy = load_group(a->from, group_at(a->out, p.n, h, w, p.group, f), f);
            float weight = average_weight(a, h, w);
            EACH_LANE(i, f)
                sum[i] += lane(dy, i, f) * weight;
        }
    }
    store_group(a->to, at, sum, f);
}
