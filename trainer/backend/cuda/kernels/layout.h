/* Kernels that move elements into another order or type, with a thread for each group written. */
#pragma once

#include "trainer/backend/cuda/kernels/thread.h"

struct input_args {
    struct shape out;
    int channels; /* of the pixels */
    float scale[OP_MAX_PIXEL_CHANNELS], shift[OP_MAX_PIXEL_CHANNELS];
    const uint8_t *pixels;
    void *y;
};

KERNEL_CODE void input_body(const struct input_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t), groups = a->out.c / f.lanes;
    if (at >= group_count(a->out, f))
        return;
    const uint8_t *pixel = a->pixels + (size_t)(at / groups) * a->channels;
    int first = (int)(at % groups) * f.lanes;
    float y[MAX_LANES] = {0};
    UNROLLED
    for (int c = 0; c < OP_MAX_PIXEL_CHANNELS; c++) {
        float value = c < a->channels ? (float)pixel[c] * a->scale[c] + a->shift[c] : 0;
        EACH_LANE(i, f)
            y[i] = first + i == c ? value : y[i];
    }
    store_group(a->y, at, y, f);
}

/* A strided convolution of an image wastes tensor cores on its few channels. Folding each square
 * of stride x stride pixels into the channels of one pixel makes it a convolution with stride 1,
 * no padding and a smaller window: 7x7 on 3 channels becomes 4x4 on 16. A folded channel is
 * (row in the square * fold + column in the square) * FOLD_CHANNELS + the image's channel. */
#define FOLD_CHANNELS 4

struct fold_args {
    struct shape in, out;
    struct window window;
    int channels; /* those of `in` that the filter has */
    const void *x;
    void *folded;
};

KERNEL_CODE void fold_body(const struct fold_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->out, f))
        return;
    struct position p = position_of(at, a->out, f);
    struct format single = {f.bf16, 1};
    int fold = a->window.stride;
    float values[MAX_LANES] = {0};
    EACH_LANE(i, f) {
        uint32_t channel = (uint32_t)p.group * f.lanes + i;
        int square = (int)(channel / FOLD_CHANNELS), c = (int)(channel % FOLD_CHANNELS);
        int h = p.h * fold + square / fold - a->window.pad_h;
        int w = p.w * fold + square % fold - a->window.pad_w;
        if (c < a->channels && h >= 0 && h < a->in.h && w >= 0 && w < a->in.w)
            values[i] = load_element(a->x, group_at(a->in, p.n, h, w, c, single), f);
    }
    store_group(a->folded, at, values, f);
}

/* Between a variable, [n][c][h][w] floats, and the NHWC filter that the libraries take. */
struct filter_args {
    struct shape variable, filter;
    int fold; /* 1 for none */
    const void *from;
    void *to;
};

KERNEL_CODE void pack_filter_body(const struct filter_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->filter, f))
        return;
    struct position p = position_of(at, a->filter, f);
    struct shape v = a->variable;
    float values[MAX_LANES] = {0};
    EACH_LANE(i, f) {
        int c = p.group * f.lanes + i, h = p.h, w = p.w;
        if (a->fold > 1) {
            h = h * a->fold + c / FOLD_CHANNELS / a->fold;
            w = w * a->fold + c / FOLD_CHANNELS % a->fold;
            c %= FOLD_CHANNELS;
        }
        if (c < v.c && h < v.h && w < v.w)
            values[i] = ((const float *)a->from)[((p.n * v.c + c) * v.h + h) * v.w + w];
    }
    store_group(a->to, at, values, f);
}

/* Where element `at` of an array in NCHW order belongs. */
KERNEL_CODE struct position planar_position(uint32_t at, struct shape shape)
{
    uint32_t row = at / (uint32_t)shape.w, plane = row / (uint32_t)shape.h;
    struct position p;
    p.w = (int)(at % (uint32_t)shape.w);
    p.h = (int)(row % (uint32_t)shape.h);
    p.group = (int)(plane % (uint32_t)shape.c);
    p.n = (int)(plane / (uint32_t)shape.c);
    return p;
}

KERNEL_CODE void unpack_filter_body(const struct filter_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->variable, f))
        return;
    struct position p = planar_position(at, a->variable);
    if (a->fold > 1) {
        p.group += (p.h % a->fold * a->fold + p.w % a->fold) * FOLD_CHANNELS;
        p.h /= a->fold;
        p.w /= a->fold;
    }
    ((float *)a->to)[at] = load_element(a->from, group_at(a->filter, p.n, p.h, p.w, p.group, f), f);
}

struct flatten_args {
    struct shape in;
    bool backward;
    const void *from;
    void *to;
};

KERNEL_CODE void flatten_body(const struct flatten_args *a, struct thread t, struct format f)
{
    uint32_t flat = thread_item(t);
    if (flat >= group_count(a->in, f))
        return;
    struct position p = planar_position(flat, a->in);
    uint32_t image = group_at(a->in, p.n, p.h, p.w, p.group, f);
    float value = load_element(a->from, a->backward ? flat : image, f);
    store_element(a->to, a->backward ? image : flat, value, f);
}

struct place_args {
    struct shape in, out;
    int stride, channel_offset;
    bool fill;
    const void *from;
    void *to;
};

/* The part of y that forward writes. */
KERNEL_CODE struct shape placed_shape(const struct place_args *a)
{
    struct shape shape = a->out;
    shape.c = a->fill ? a->out.c : a->in.c;
    return shape;
}

KERNEL_CODE void copy_group(void *to, uint32_t at, struct group group, struct format f)
{
    float values[MAX_LANES] = {0};
    EACH_LANE(i, f)
        values[i] = lane(group, i, f);
    store_group(to, at, values, f);
}

KERNEL_CODE void place_body(const struct place_args *a, struct thread t, struct format f)
{
    if (thread_item(t) >= group_count(placed_shape(a), f))
        return;
    struct position p = position_of(thread_item(t), placed_shape(a), f);
    int offset = a->channel_offset / f.lanes, source = a->fill ? p.group - offset : p.group;
    struct group x = zero_group();
    if (source >= 0 && source < a->in.c / f.lanes)
        x = load_group(a->from, group_at(a->in, p.n, p.h * a->stride, p.w * a->stride, source, f),
                       f);
    copy_group(a->to, group_at(a->out, p.n, p.h, p.w, source + offset, f), x, f);
}

KERNEL_CODE void unplace_body(const struct place_args *a, struct thread t, struct format f)
{
    uint32_t at = thread_item(t);
    if (at >= group_count(a->in, f))
        return;
    struct position p = position_of(at, a->in, f);
    int h = p.h / a->stride, w = p.w / a->stride, source = p.group + a->channel_offset / f.lanes;
    struct group dy = zero_group();
    if (p.h % a->stride == 0 && p.w % a->stride == 0 && h < a->out.h && w < a->out.w)
        dy = load_group(a->from, group_at(a->out, p.n, h, w, source, f), f);
    copy_group(a->to, at, dy, f);
}
