/* The variants that passes.c defines, one for each time that it is compiled. */
#pragma once

#include "psd/optimizer/optimizer.h"

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512;
