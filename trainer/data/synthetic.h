/* Synthetic data: sample p is image p % SYNTHETIC_PERIOD of a pool of noise. The pool goes on for
 * one batch past that period, so that every slice lies in it in one piece. */
#pragma once

#include "trainer/data/data.h"

enum {
    SYNTHETIC_PERIOD = 128
};

/* Random images, grey or colour, of any size a loader asks for, with no test set. `train_count`
 * only gives an epoch its length. A batch costs nothing: it points into a pool that never changes.
 */
struct dataset *dataset_synthetic(int classes, int64_t train_count, struct error *error);

void synthetic_fill(uint8_t *pool, size_t images, size_t image_bytes, uint64_t seed);

int32_t synthetic_label(int64_t position, int classes, uint64_t seed);
