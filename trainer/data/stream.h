/* The training stream as pure functions of a seed and a sample's position. Workers of one job and
 * resumed jobs rely on these giving the same answers. */
#pragma once

#include <stdint.h>

/* Which of `count` images stands at this position. Each epoch is its own permutation, computed in
 * constant time and memory. */
int64_t stream_image(uint64_t seed, int64_t position, int64_t count);

/* A state for random_next() that is this sample's own. */
uint64_t stream_random_state(uint64_t seed, int64_t position);
