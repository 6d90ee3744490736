/* Chooses among the variants that passes.c defines, one for each time that it is compiled. */
#include <string.h>

#include "psd/optimizer/optimizer.h"

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512;

const struct kernels *kernels_named(const char *name)
{
#ifdef __x86_64__
    if (strcmp(name, kernels_avx512.name) == 0 && __builtin_cpu_supports("avx512f"))
        return &kernels_avx512;
    if (strcmp(name, kernels_avx2.name) == 0 && __builtin_cpu_supports("avx2"))
        return &kernels_avx2;
#endif
    return strcmp(name, kernels_portable.name) == 0 ? &kernels_portable : NULL;
}

const struct kernels *kernels_best(void)
{
    const struct kernels *best = kernels_named("avx512");
    if (!best)
        best = kernels_named("avx2");
    return best ? best : &kernels_portable;
}
