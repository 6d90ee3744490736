#include "proto/base/bf16.h"

#include "proto/base/util.h"

#define INLINE static inline __attribute__((always_inline))

enum {
    BLOCK = 1024,
    LARGEST = 0x7F7F, /* the magnitude of the largest finite bf16 */
};

/* Plain rounding is right for every magnitude below the largest. Others are rare, so
 * a block pays for the special cases only if it has one. */
INLINE void narrow(uint16_t *restrict to, const float *restrict from, size_t count)
{
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t end = min_u64(first + BLOCK, count);
        uint32_t largest = 0;
        for (size_t i = first; i < end; i++) {
            uint32_t bits;
            memcpy(&bits, &from[i], sizeof bits);
            to[i] = (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
            uint32_t unsigned_bits = bits << 1;
            largest = unsigned_bits > largest ? unsigned_bits : largest;
        }
        for (size_t i = first; largest >> 17 >= LARGEST && i < end; i++)
            to[i] = bf16_from_float(from[i]);
    }
}

INLINE void widen(float *restrict to, const uint16_t *restrict from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = bf16_to_float(from[i]);
}

/* The compiler vectorises both once for each instruction set. A call asks the processor's features
 * afresh, which costs a load; ifuncs would run before the sanitizers are ready. */
#define DEFINE_VARIANT(name, ...)                                                                  \
    __VA_ARGS__ static void narrow_##name(uint16_t *restrict to, const float *restrict from,       \
                                          size_t count)                                            \
    {                                                                                              \
        narrow(to, from, count);                                                                   \
    }                                                                                              \
    __VA_ARGS__ static void widen_##name(float *restrict to, const uint16_t *restrict from,        \
                                         size_t count)                                             \
    {                                                                                              \
        widen(to, from, count);                                                                    \
    }

DEFINE_VARIANT(portable, )

#ifdef __x86_64__
DEFINE_VARIANT(avx2, __attribute__((target("avx2"))))
DEFINE_VARIANT(avx512, __attribute__((target("avx512f,avx512bw"))))
#define BEST(function)                                                                             \
    (__builtin_cpu_supports("avx512bw") ? function##_avx512                                        \
     : __builtin_cpu_supports("avx2")   ? function##_avx2                                          \
                                        : function##_portable)
#else
#define BEST(function) function##_portable
#endif

void bf16_narrow(uint16_t *to, const float *from, size_t count)
{
    BEST(narrow)(to, from, count);
}

void bf16_widen(float *to, const uint16_t *from, size_t count)
{
    BEST(widen)(to, from, count);
}
