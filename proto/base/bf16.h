/* Conversion between float and bfloat16, vectorised for the processor at hand. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Rounds to nearest, ties to even. A NaN stays a NaN, and a finite number stays finite. */
static inline uint16_t bf16_from_float(float value)
{
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    int32_t magnitude = bits & 0x7FFFFFFF;
    int32_t capped = magnitude < 0x7F7F0000 ? magnitude : 0x7F7F0000; /* the largest bf16 */
    int32_t rounded = capped + 0x7FFF + ((capped >> 16) & 1);
    int32_t special = magnitude | (magnitude > 0x7F800000 ? 0x00400000 : 0);
    int32_t result = (magnitude < 0x7F800000 ? rounded : special) | (bits ^ magnitude);
    return (uint16_t)((uint32_t)result >> 16);
}

static inline float bf16_to_float(uint16_t value)
{
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

/* The same over arrays, which must not overlap. */
void bf16_narrow(uint16_t *to, const float *from, size_t count);
void bf16_widen(float *to, const uint16_t *from, size_t count);
