/* Each output row is blended from input rows and then resampled along itself, so that the costlier
 * second pass runs only on rows that are kept, and on one that is still in the cache. */
#include "trainer/data/resize.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <tmmintrin.h>
#endif

enum {
    WEIGHT_BITS = 14,
    HALF = 1 << (WEIGHT_BITS - 1),
    VECTOR_BYTES = 16,
};

/* Output pixel i is the weighted sum of counts[i] input pixels from starts[i]. */
struct axis {
    int length;
    int taps; /* room for each pixel's weights: a multiple of 4, filled up with zeros */
    int32_t *starts;
    int32_t *counts;
    int16_t *weights;
};

struct kernels {
    /* Blends `count` rows, `row_bytes` apart, into `size` bytes. */
    void (*blend)(uint8_t *out, const uint8_t *rows, size_t row_bytes, size_t size,
                  const int16_t *weights, int count);
    /* May read `taps` pixels and VECTOR_BYTES past the row's end. */
    void (*resample)(uint8_t *out, const uint8_t *row, int channels, const struct axis *axis);
};

static int clamp(double value, int low, int high)
{
    if (value < low)
        return low;
    return value > high ? high : (int)value;
}

/* The triangle filter reaches this far to each side of an output pixel's centre. */
static double radius_of(double length, int out_length)
{
    return length > out_length ? length / out_length : 1;
}

static void pixels_near(double centre, double radius, int limit, int *first, int *end)
{
    *first = clamp(centre - radius + 0.5, 0, limit - 1);
    *end = clamp(centre + radius + 0.5, *first + 1, limit);
}

void resize_reach(double start, double length, int out_length, int limit, int *first, int *end)
{
    double radius = radius_of(length, out_length);
    double half_pixel = length / out_length / 2;
    int unused;
    pixels_near(start + half_pixel, radius, limit, first, &unused);
    pixels_near(start + length - half_pixel, radius, limit, &unused, end);
}

/* Returns the bytes that the axis needs for its arrays. */
static size_t size_axis(struct axis *axis, double length, int out_length)
{
    axis->length = out_length;
    axis->taps = (int)round_up((uint64_t)ceil(2 * radius_of(length, out_length)), 4);
    return (size_t)out_length * (2 * sizeof(int32_t) + axis->taps * sizeof(int16_t));
}

static double triangle(int pixel, double centre, double radius)
{
    double height = radius - fabs(pixel + 0.5 - centre);
    return height > 1e-9 ? height : 1e-9; /* so that no sum is zero */
}

static void fill_axis(struct axis *axis, void *memory, double start, double length, int limit,
                      bool flip)
{
    axis->starts = memory;
    axis->counts = axis->starts + axis->length;
    axis->weights = (int16_t *)(axis->counts + axis->length);
    memset(axis->weights, 0, sizeof(int16_t) * axis->taps * axis->length);
    double radius = radius_of(length, axis->length);
    double step = length / axis->length;
    for (int i = 0; i < axis->length; i++) {
        double centre = start + ((flip ? axis->length - 1 - i : i) + 0.5) * step;
        int first;
        int end;
        pixels_near(centre, radius, limit, &first, &end);
        int count = (int)min_u64(end - first, axis->taps);
        double total = 0;
        for (int k = 0; k < count; k++)
            total += triangle(first + k, centre, radius);

        /* Rounding the running sum makes the weights add up to exactly one. */
        double scale = (1 << WEIGHT_BITS) / total;
        double sum = 0.5;
        int given = 0;
        for (int k = 0; k < count; k++) {
            sum += triangle(first + k, centre, radius) * scale;
            axis->weights[(size_t)i * axis->taps + k] = (int16_t)((int)sum - given);
            given = (int)sum;
        }
        axis->starts[i] = first;
        axis->counts[i] = count;
    }
}

static uint8_t weigh(const uint8_t *values, size_t distance, const int16_t *weights, int count)
{
    int32_t sum = HALF;
    for (int k = 0; k < count; k++)
        sum += weights[k] * values[k * distance];
    return (uint8_t)(sum >> WEIGHT_BITS);
}

static void blend_portable(uint8_t *out, const uint8_t *rows, size_t row_bytes, size_t size,
                           const int16_t *weights, int count)
{
    for (size_t i = 0; i < size; i++)
        out[i] = weigh(rows + i, row_bytes, weights, count);
}

static void resample_portable(uint8_t *out, const uint8_t *row, int channels,
                              const struct axis *axis)
{
    for (int i = 0; i < axis->length; i++)
        for (int c = 0; c < channels; c++)
            *out++ = weigh(row + (size_t)axis->starts[i] * channels + c, channels,
                           axis->weights + (size_t)i * axis->taps, axis->counts[i]);
}

static const struct kernels portable_kernels = {blend_portable, resample_portable};

#ifdef __x86_64__
/* Both kernels pair up two taps, so that one multiply-add of 16-bit lanes serves them both. */

static __m128i load(const void *bytes)
{
    return _mm_loadu_si128(bytes);
}

static __m128i add_products(__m128i sum, __m128i pairs, __m128i weights)
{
    return _mm_add_epi32(sum, _mm_madd_epi16(pairs, weights));
}

static __m128i narrow(__m128i low, __m128i high)
{
    return _mm_packs_epi32(_mm_srai_epi32(low, WEIGHT_BITS), _mm_srai_epi32(high, WEIGHT_BITS));
}

static void blend_sse2(uint8_t *out, const uint8_t *rows, size_t row_bytes, size_t size,
                       const int16_t *weights, int count)
{
    if (size < VECTOR_BYTES) {
        blend_portable(out, rows, row_bytes, size, weights, count);
        return;
    }
    const __m128i zero = _mm_setzero_si128();
    for (size_t next = 0; next < size; next += VECTOR_BYTES) {
        size_t at = min_u64(next, size - VECTOR_BYTES); /* the last vector overlaps */
        __m128i sums[4];
        sums[0] = sums[1] = sums[2] = sums[3] = _mm_set1_epi32(HALF);
        for (int k = 0; k < count; k += 2) {
            __m128i upper = load(rows + k * row_bytes + at);
            __m128i lower = k + 1 < count ? load(rows + (k + 1) * row_bytes + at) : zero;
            __m128i pair = _mm_shuffle_epi32(_mm_loadu_si32(weights + k), 0);
            __m128i left = _mm_unpacklo_epi8(upper, lower);
            __m128i right = _mm_unpackhi_epi8(upper, lower);
            sums[0] = add_products(sums[0], _mm_unpacklo_epi8(left, zero), pair);
            sums[1] = add_products(sums[1], _mm_unpackhi_epi8(left, zero), pair);
            sums[2] = add_products(sums[2], _mm_unpacklo_epi8(right, zero), pair);
            sums[3] = add_products(sums[3], _mm_unpackhi_epi8(right, zero), pair);
        }
        _mm_storeu_si128((void *)(out + at),
                         _mm_packus_epi16(narrow(sums[0], sums[1]), narrow(sums[2], sums[3])));
    }
}

/* The sums of one pixel's red, green and blue, and an unused lane. */
__attribute__((target("ssse3"))) static inline __m128i
weigh_colour(const uint8_t *row, const struct axis *axis, int i, int taps)
{
    const __m128i front = _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1);
    const __m128i back = _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1);
    __m128i sum = _mm_set1_epi32(HALF);
    for (int k = 0; k < taps; k += 4) {
        __m128i pixels = load(row + (size_t)(axis->starts[i] + k) * 3);
        __m128i weights = _mm_loadu_si64(axis->weights + (size_t)i * taps + k);
        sum = add_products(sum, _mm_shuffle_epi8(pixels, front), _mm_shuffle_epi32(weights, 0x00));
        sum = add_products(sum, _mm_shuffle_epi8(pixels, back), _mm_shuffle_epi32(weights, 0x55));
    }
    return sum;
}

__attribute__((target("ssse3"))) static inline void
resample_colour(uint8_t *out, const uint8_t *row, struct axis axis, int taps)
{
    const __m128i dense = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    int i = 0;
    for (; i + 4 <= axis.length; i += 4, out += 12) {
        __m128i sums[4];
        for (int j = 0; j < 4; j++)
            sums[j] = weigh_colour(row, &axis, i + j, taps);
        __m128i bytes = _mm_packus_epi16(narrow(sums[0], sums[1]), narrow(sums[2], sums[3]));
        bytes = _mm_shuffle_epi8(bytes, dense);
        _mm_storeu_si64(out, bytes);
        _mm_storeu_si32(out + 8, _mm_srli_si128(bytes, 8));
    }
    struct axis rest = {axis.length - i, taps, axis.starts + i, axis.counts + i,
                        axis.weights + (size_t)i * taps};
    resample_portable(out, row, 3, &rest);
}

__attribute__((target("ssse3"))) static void resample_ssse3(uint8_t *out, const uint8_t *row,
                                                            int channels, const struct axis *axis)
{
    if (channels != 3)
        resample_portable(out, row, channels, axis);
    else if (axis->taps == 4) /* the usual case, unrolled */
        resample_colour(out, row, *axis, 4);
    else
        resample_colour(out, row, *axis, axis->taps);
}

static const struct kernels ssse3_kernels = {blend_sse2, resample_ssse3};
#endif

static int resize_with(const struct kernels *kernels, const struct picture *picture,
                       const struct view *view, uint8_t *out, struct buffer *buffer,
                       struct error *error)
{
    int left;
    int right;
    resize_reach(view->x, view->width, view->out_width, picture->width, &left, &right);
    struct axis across;
    struct axis down;
    size_t across_bytes = size_axis(&across, view->width, view->out_width);
    size_t down_bytes = size_axis(&down, view->height, view->out_height);
    size_t channels = picture->channels;
    size_t row_bytes = (right - left) * channels;
    size_t slack_bytes = across.taps * channels + VECTOR_BYTES;
    uint8_t *memory =
        buffer_reserve(buffer, across_bytes + down_bytes + row_bytes + slack_bytes, error);
    if (!memory)
        return -1;
    fill_axis(&across, memory, view->x - left, view->width, right - left, view->flip);
    fill_axis(&down, memory + across_bytes, view->y, view->height, picture->height, false);
    uint8_t *row = memory + across_bytes + down_bytes;
    memset(row + row_bytes, 0, slack_bytes);

    for (int y = 0; y < view->out_height; y++, out += view->out_width * channels) {
        kernels->blend(row, picture->pixels + down.starts[y] * picture->row_bytes + left * channels,
                       picture->row_bytes, row_bytes, down.weights + (size_t)y * down.taps,
                       down.counts[y]);
        kernels->resample(out, row, picture->channels, &across);
    }
    return 0;
}

int resize(const struct picture *picture, const struct view *view, uint8_t *out,
           struct buffer *buffer, struct error *error)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("ssse3"))
        return resize_with(&ssse3_kernels, picture, view, out, buffer, error);
#endif
    return resize_portable(picture, view, out, buffer, error);
}

int resize_portable(const struct picture *picture, const struct view *view, uint8_t *out,
                    struct buffer *buffer, struct error *error)
{
    return resize_with(&portable_kernels, picture, view, out, buffer, error);
}
