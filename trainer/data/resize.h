/* Bilinear resizing of 8-bit images that averages when it shrinks, as Pillow's does. The arithmetic
 * is in integers, so that every processor gives the same bytes. */
#pragma once

#include "trainer/data/files.h"

struct picture {
    const uint8_t *pixels;
    int width, height;
    int channels; /* 1 or 3, interleaved */
    size_t row_bytes;
};

/* A part of a picture, and what to make of it. Pixel i covers i to i + 1. */
struct view {
    double x, y, width, height;
    int out_width, out_height;
    bool flip;
};

/* The pixels, from *first to before *end, that resizing reads along one axis of `limit` pixels. */
void resize_reach(double start, double length, int out_length, int limit, int *first, int *end);

/* Writes the view densely to `out`, with the picture's channels. */
int resize(const struct picture *picture, const struct view *view, uint8_t *out,
           struct buffer *buffer, struct error *error);

/* The same without vector instructions, as other processors get it. */
int resize_portable(const struct picture *picture, const struct view *view, uint8_t *out,
                    struct buffer *buffer, struct error *error);
