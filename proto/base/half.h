/* Conversion between float and IEEE half precision, in a form that the compiler vectorises. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float half_to_float(uint16_t half)
{
    uint32_t magnitude = half & 0x7FFFU, moved = magnitude << 13;
    uint32_t bits = magnitude >= 0x7C00   ? moved | 0x7F800000
                    : magnitude >= 0x0400 ? moved + (112U << 23)
                                          : bits_of_float((float)magnitude * 0x1p-24F);
    return float_of_bits(bits | (half & 0x8000U) << 16);
}

/* Rounds to nearest, ties to even. */
static inline uint16_t half_from_float(float value)
{
    uint32_t bits = bits_of_float(value), magnitude = bits & 0x7FFFFFFF;
    uint32_t normal = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    /* Adding a half leaves just the bits of a subnormal, and the addition rounds them. */
    uint32_t tiny = bits_of_float(float_of_bits(magnitude) + 0.5F) - bits_of_float(0.5F);
    uint32_t half = magnitude > 0x7F800000    ? 0x7E00
                    : magnitude >= 0x47800000 ? 0x7C00
                    : magnitude >= 0x38800000 ? normal
                                              : tiny;
    return (uint16_t)(half | ((bits >> 16) & 0x8000));
}
