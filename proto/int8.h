/* Floats as bytes. Each block of INT8_BLOCK numbers is a bf16 scale and then a signed byte for
 * each, and the whole is padded to 4 bytes. A byte times its scale is exact in a float, so every
 * processor gives the same bits. Finite numbers stay finite, and a block with any other has no
 * finite one. */
#pragma once

#include <stddef.h>

#define INT8_BLOCK 128
#define INT8_BLOCK_BYTES (2 + INT8_BLOCK)

size_t int8_size_bytes(size_t count);

/* `residual` is what the last call for these numbers rounded away. It is added first, and then
 * replaced. No more of it counts than 1/64 of a block's largest number, so the error is always
 * small beside the numbers at hand, and zeros stay zeros. It may be NULL. */
void int8_encode(void *to, const float *from, float *residual, size_t count);
void int8_decode(float *to, const void *from, size_t count);

/* sum += weight * from */
void int8_add(float *sum, const void *from, float weight, size_t count);

/* Encodes `goal` - `shown`, and adds that to `shown` as int8_add() with a weight of 1 does. */
void int8_follow(void *to, float *shown, const float *goal, size_t count);
