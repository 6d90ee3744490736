/* The arithmetic of collectives: several arrays into one, always in the order given. */
#pragma once

#include "proto/call.h"

struct operand {
    const void *data; /* aligned for its type */
    float weight;     /* for a mean of floats */
};

/* Writes the result to each output, any of which may be one of the operands. Floats of 16 bits are
 * combined as float, and rounded once. Infinities and NaNs pass through. Without operands the
 * result is zeros. */
void combine(enum element_type type, enum reduction reduction, const struct operand *operands,
             size_t operand_count, void *const *outputs, size_t output_count, size_t size_bytes);

/* A sum or a mean of `count` numbers that come and go as proto/int8.h has them. */
void combine_int8(enum reduction reduction, const struct operand *operands, size_t operand_count,
                  void *const *outputs, size_t output_count, size_t count, float *residual);
