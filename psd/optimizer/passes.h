/* The variants that passes.c defines, one for each time that it is compiled. */
#ifndef PSD_OPTIMIZER_PASSES_H
#define PSD_OPTIMIZER_PASSES_H

#include "psd/optimizer/optimizer.h"

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512;

#endif
