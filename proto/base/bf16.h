/* Conversion between float and bfloat16, vectorised for the processor at hand. */
#ifndef PSD_BASE_BF16_H
#define PSD_BASE_BF16_H

#include <stddef.h>
#include <stdint.h>

/* Rounds to nearest, ties to even. A NaN stays a NaN, and a finite number stays finite. */
void bf16_narrow(uint16_t *to, const float *from, size_t count);

void bf16_widen(float *to, const uint16_t *from, size_t count);

#endif
