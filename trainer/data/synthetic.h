/* Synthetic data: sample p is image p % SYNTHETIC_PERIOD of a pool of noise. The pool goes on for
 * one batch past that period, so that every slice lies in it in one piece. */
#ifndef PSD_DATA_SYNTHETIC_H
#define PSD_DATA_SYNTHETIC_H

#include <stddef.h>
#include <stdint.h>

enum {
    SYNTHETIC_PERIOD = 128
};

void synthetic_fill(uint8_t *pool, size_t images, size_t image_bytes, uint64_t seed);

int32_t synthetic_label(int64_t position, int classes, uint64_t seed);

#endif
