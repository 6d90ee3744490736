#include "proto/base/bf16.h"

/* The compiler vectorises each loop once for each instruction set. A call asks the processor's
 * features afresh, which costs a load; ifuncs would run before the sanitizers are ready. */
#define DEFINE_VARIANT(name, ...)                                                                  \
    __VA_ARGS__ static void narrow_##name(uint16_t *restrict to, const float *restrict from,       \
                                          size_t count)                                            \
    {                                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            to[i] = bf16_from_float(from[i]);                                                      \
    }                                                                                              \
    __VA_ARGS__ static void widen_##name(float *restrict to, const uint16_t *restrict from,        \
                                         size_t count)                                             \
    {                                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            to[i] = bf16_to_float(from[i]);                                                        \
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
