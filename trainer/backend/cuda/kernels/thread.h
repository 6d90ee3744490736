/* What a kernel is made of. Each is one function that does one thread's share of one phase, with a
 * barrier between phases, and uses nothing else of CUDA. So it also compiles as plain C, and the
 * tests run it on the host thread by thread, with the launch's real geometry. */
#pragma once

#include "trainer/backend/op_math.h"

#include <string.h>

#ifdef __CUDACC__
#define KERNEL_CODE static __host__ __device__ __forceinline__
#else
#define KERNEL_CODE static inline
#endif

/* Arrays stay in registers only if the loops over them are unrolled. */
#ifdef __CUDA_ARCH__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED
#endif

#define BLOCK_THREADS 256
#define BLOCKS_PER_MULTIPROCESSOR 4 /* registers are rationed so that this many fit at once */
#define MAX_LANES 8

struct thread {
    uint32_t block, index;
    int phase;
    float *shared; /* the block's */
};

/* A thread moves `lanes` neighbouring elements at once: one, or 16 aligned bytes of them. On the
 * GPU both fields are constants of the compiled kernel. */
struct format {
    bool bf16;
    int lanes;
};

/* NOLINTBEGIN(bugprone-macro-parentheses): the first argument is a name to declare */
#define EACH_LANE(i, format)                                                                       \
    UNROLLED                                                                                       \
    for (int i = 0; i < (format).lanes; i++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* The thread's number in a launch of one thread for each item. */
KERNEL_CODE uint32_t thread_item(struct thread t)
{
    return t.block * BLOCK_THREADS + t.index;
}

KERNEL_CODE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

KERNEL_CODE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* To nearest, ties to even, as the GPU's own instruction rounds. */
KERNEL_CODE uint32_t round_to_bf16(float value)
{
    uint32_t bits = float_to_bits(value);
    return (bits << 1) > 0xFF000000U ? 0x7FFF : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

KERNEL_CODE uint32_t round_pair_to_bf16(float low, float high)
{
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return round_to_bf16(low) | round_to_bf16(high) << 16;
#endif
}

KERNEL_CODE float load_element(const void *array, size_t at, struct format f)
{
    if (f.bf16)
        return float_from_bits((uint32_t)((const uint16_t *)array)[at] << 16);
    return ((const float *)array)[at];
}

KERNEL_CODE void store_element(void *array, size_t at, float value, struct format f)
{
    if (f.bf16)
        ((uint16_t *)array)[at] = (uint16_t)round_to_bf16(value);
    else
        ((float *)array)[at] = value;
}

/* A group of lanes as it lies in memory. Loading is apart from widening, so that a thread can have
 * several loads under way before it needs the first. */
struct __attribute__((aligned(16), may_alias)) group {
    uint32_t words[4];
};

KERNEL_CODE struct group zero_group(void)
{
    struct group group = {{0, 0, 0, 0}};
    return group;
}

/* `at` counts groups. */
KERNEL_CODE struct group load_group(const void *array, size_t at, struct format f)
{
    struct group group = zero_group();
    if (f.lanes > 1)
        group = ((const struct group *)array)[at];
    else
        group.words[0] =
            f.bf16 ? ((const uint16_t *)array)[at] : float_to_bits(((const float *)array)[at]);
    return group;
}

KERNEL_CODE float lane(struct group group, int i, struct format f)
{
    if (!f.bf16)
        return float_from_bits(group.words[i]);
    return float_from_bits(i % 2 ? group.words[i / 2] & 0xFFFF0000U : group.words[i / 2] << 16);
}

KERNEL_CODE void store_group(void *array, size_t at, const float *values, struct format f)
{
    if (f.lanes == 1) {
        store_element(array, at, values[0], f);
        return;
    }
    struct group group;
    UNROLLED
    for (size_t i = 0; i < 4; i++)
        group.words[i] = f.bf16 ? round_pair_to_bf16(values[2 * i], values[2 * i + 1])
                                : float_to_bits(values[i]);
    ((struct group *)array)[at] = group;
}

/* A place in an NHWC array whose channels are counted in groups. */
struct position {
    int n, h, w, group;
};

KERNEL_CODE uint32_t group_count(struct shape shape, struct format f)
{
    return (uint32_t)shape.n * shape.h * shape.w * (shape.c / f.lanes);
}

KERNEL_CODE struct position position_of(uint32_t at, struct shape shape, struct format f)
{
    uint32_t groups = shape.c / f.lanes, pixel = at / groups, row = pixel / (uint32_t)shape.w;
    struct position p;
    p.group = (int)(at % groups);
    p.w = (int)(pixel % (uint32_t)shape.w);
    p.h = (int)(row % (uint32_t)shape.h);
    p.n = (int)(row / (uint32_t)shape.h);
    return p;
}

KERNEL_CODE uint32_t group_at(struct shape shape, int n, int h, int w, int group, struct format f)
{
    return (((uint32_t)n * shape.h + h) * shape.w + w) * (shape.c / f.lanes) + group;
}
