#include "proto/int8.h"

#include <math.h>

#include "proto/base/bf16.h"
#include "proto/base/util.h"

#define INLINE static inline __attribute__((always_inline))

#define LEAST_SCALE 0x0080    /* the smallest normal number */
#define GREATEST_SCALE 0x7C01 /* 127 times the next would overflow */
#define INFINITE_SCALE 0x7F80
#define ROUNDER 0x1.8p23F /* a sum with it has no fraction */

size_t int8_size_bytes(size_t count)
{
    return round_up(2 * divide_up(count, INT8_BLOCK) + count, sizeof(float));
}

/* ---- One block */

/* By the bits, so that it is NaN if any is. */
INLINE float largest_of(const float *numbers, size_t count)
{
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, &numbers[i], sizeof bits);
        largest = (bits & INT32_MAX) > largest ? bits & INT32_MAX : largest;
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}

/* Rounded up, so that no byte passes 127. */
INLINE uint16_t scale_for(float largest)
{
    float exact = largest / 127;
    uint32_t bits;
    memcpy(&bits, &exact, sizeof bits);
    return (uint16_t)min_u64(max_u64((bits + 0xFFFF) >> 16, LEAST_SCALE), GREATEST_SCALE);
}

/* An infinity keeps its sign, and all else becomes NaN. */
static void write_not_finite(uint8_t *to, const float *from, float *lost, size_t count)
{
    memcpy(to, &(uint16_t){INFINITE_SCALE}, 2);
    for (size_t i = 0; i < count; i++) {
        to[2 + i] = (uint8_t)((from[i] == INFINITY) - (from[i] == -INFINITY));
        lost[i] = 0;
    }
}

INLINE void write_block(uint8_t *restrict to, const float *restrict from, float *restrict lost,
                        size_t count)
{
    float largest = largest_of(from, count);
    if (!isfinite(largest))
        return write_not_finite(to, from, lost, count);
    uint16_t bits = scale_for(largest);
    float scale = bf16_to_float(bits), inverse = 1 / scale;
    memcpy(to, &(uint16_t){largest > 0 ? bits : 0},
           2); /* a weight would make the least subnormal */
    for (size_t i = 0; i < count; i++) {
        float whole = from[i] * inverse + ROUNDER - ROUNDER;
        to[2 + i] = (uint8_t)(int32_t)whole;
        lost[i] = from[i] - whole * scale;
    }
}

INLINE float scale_of(const uint8_t *block)
{
    uint16_t bits;
    memcpy(&bits, block, 2);
    return bf16_to_float(bits);
}

enum action {
    ENCODE,
    FEED_BACK,
    FOLLOW,
    DECODE,
    ADD,
};

struct pass {
    enum action action;
    uint8_t *encoded;
    const float *given;
    float *changed;
    float weight;
};

INLINE void feed_back(uint8_t *to, const float *restrict from, float *restrict residual,
                      size_t count)
{
    float sums[INT8_BLOCK], largest = largest_of(from, count);
    float most = largest < 0x1p127F ? largest / 64 : 0;
    for (size_t i = 0; i < count; i++) {
        float owed = residual[i] < most ? residual[i] : most;
        sums[i] = from[i] + (owed > -most ? owed : -most);
    }
    write_block(to, sums, residual, count);
}

INLINE void add_block(float *restrict sum, const uint8_t *restrict from, float weight, size_t count)
{
    float scale = weight * scale_of(from);
    for (size_t i = 0; i < count; i++)
        sum[i] += (float)(int8_t)from[2 + i] * scale;
}

INLINE void decode_block(float *restrict to, const uint8_t *restrict from, size_t count)
{
    float scale = scale_of(from);
    for (size_t i = 0; i < count; i++)
        to[i] = (float)(int8_t)from[2 + i] * scale;
}

INLINE void run_block(const struct pass *pass, size_t first, size_t count)
{
    uint8_t *block = pass->encoded + first / INT8_BLOCK * INT8_BLOCK_BYTES;
    float changes[INT8_BLOCK], lost[INT8_BLOCK];
    switch (pass->action) {
    case ENCODE:
        return write_block(block, pass->given + first, lost, count);
    case FEED_BACK:
        return feed_back(block, pass->given + first, pass->changed + first, count);
    case FOLLOW:
        for (size_t i = 0; i < count; i++)
            changes[i] = pass->given[first + i] - pass->changed[first + i];
        write_block(block, changes, lost, count);
        return add_block(pass->changed + first, block, 1, count);
    case DECODE:
        return decode_block(pass->changed + first, block, count);
    case ADD:
        return add_block(pass->changed + first, block, pass->weight, count);
    }
}

/* ---- Arrays */

/* Full blocks have loops of a known length. */
INLINE void run_blocks(const struct pass *pass, size_t count)
{
    size_t first = 0;
    for (; first + INT8_BLOCK <= count; first += INT8_BLOCK)
        run_block(pass, first, INT8_BLOCK);
    if (first < count)
        run_block(pass, first, count % INT8_BLOCK);
}

static void run_portably(const struct pass *pass, size_t count)
{
    run_blocks(pass, count);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void run_with_avx2(const struct pass *pass, size_t count)
{
    run_blocks(pass, count);
}
#define RUN_BEST (__builtin_cpu_supports("avx2") ? run_with_avx2 : run_portably)
#else
#define RUN_BEST run_portably
#endif

static void encode(const struct pass *pass, size_t count)
{
    if (count > 0) /* the padding */
        memset(pass->encoded + int8_size_bytes(count) - sizeof(float), 0, sizeof(float));
    RUN_BEST(pass, count);
}

void int8_encode(void *to, const float *from, float *residual, size_t count)
{
    encode(&(struct pass){residual ? FEED_BACK : ENCODE, to, from, .changed = residual}, count);
}

void int8_follow(void *to, float *shown, const float *goal, size_t count)
{
    encode(&(struct pass){FOLLOW, to, goal, .changed = shown}, count);
}

void int8_decode(float *to, const void *from, size_t count)
{
    RUN_BEST(&(struct pass){DECODE, (uint8_t *)from, .changed = to}, count);
}

void int8_add(float *sum, const void *from, float weight, size_t count)
{
    RUN_BEST(&(struct pass){ADD, (uint8_t *)from, .changed = sum, .weight = weight}, count);
}
