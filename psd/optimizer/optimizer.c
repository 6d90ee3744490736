#include "psd/optimizer/optimizer.h"

#include <string.h>

#include "psd/optimizer/passes.h"

unsigned optimizer_slots(const struct optimizer *optimizer)
{
    switch (optimizer->kind) {
    case OPTIMIZER_SGD:
        return optimizer->momentum != 0;
    case OPTIMIZER_RMSPROP:
        return 1 + (optimizer->momentum != 0);
    case OPTIMIZER_ADAM:
    case OPTIMIZER_ADAMW:
        return 2;
    case OPTIMIZER_ASSIGN:
        break;
    }
    return 0;
}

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
