/* The widest vector of floats that the compiler's flags allow, and the few operations on it that C
 * has no operator for. Each is exact or correctly rounded, so the width never changes a result. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LANES (VECTOR_BYTES / sizeof(float))
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t masks __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE floats vector_load(const void *from)
{
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE floats vector_load_bf16(const uint16_t *from)
{
    halves narrow;
    memcpy(&narrow, from, sizeof narrow);
#if VECTOR_BYTES == 64
    words wide = (words)_mm512_cvtepu16_epi32((__m256i)narrow);
#elif VECTOR_BYTES == 32
    words wide = (words)_mm256_cvtepu16_epi32((__m128i)narrow);
#else
    words wide = __builtin_convertvector(narrow, words);
#endif
    return (floats)(wide << 16);
}

INLINE void vector_store(float *to, floats vector)
{
    memcpy(to, &vector, sizeof vector);
}

/* Bypasses the cache. `to` is aligned, and vector_stream_end() must follow. */
INLINE void vector_stream(float *to, floats vector)
{
#if VECTOR_BYTES == 64
    _mm512_stream_ps(to, vector);
#elif VECTOR_BYTES == 32
    _mm256_stream_ps(to, vector);
#elif defined(__x86_64__)
    _mm_stream_ps(to, vector);
#else
    vector_store(to, vector);
#endif
}

INLINE void vector_stream_end(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

INLINE floats vector_sqrt(floats vector)
{
#if VECTOR_BYTES == 64
    return _mm512_sqrt_ps(vector);
#elif VECTOR_BYTES == 32
    return _mm256_sqrt_ps(vector);
#else
    return (floats){__builtin_sqrtf(vector[0]), __builtin_sqrtf(vector[1]),
                    __builtin_sqrtf(vector[2]), __builtin_sqrtf(vector[3])};
#endif
}

/* Takes `yes` in the lanes whose sign bit is set. */
INLINE floats vector_select(words signs, floats yes, floats no)
{
#if VECTOR_BYTES == 32
    return _mm256_blendv_ps(no, yes, (floats)signs);
#else
    masks mask = (masks)signs >> 31;
    return (floats)((mask & (masks)yes) | (~mask & (masks)no));
#endif
}

/* Whether any lane has one of `bits` set. */
INLINE bool vector_any(words vector, uint32_t bits)
{
    uint32_t all = 0;
    for (size_t lane = 0; lane < LANES; lane++)
        all |= vector[lane];
    return (all & bits) != 0;
}
