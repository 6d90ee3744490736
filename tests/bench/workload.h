/* The exchange workload, as the C programs share it. workload.py is the same for the peers.
 *
 * Values start at zero, and each worker pushes the same gradients at every step. They differ by
 * worker, variable and element, and are small whole numbers, so the final values are exact. */
#pragma once

#include <stdio.h>

#include "proto/base/util.h"

#define WORKLOAD_RATE 0.015625F
#define WORKLOAD_PERIOD 5

/* Ends a benchmark program with status 1. */
_Noreturn void die(const char *format, ...) PRINTF_LIKE(1, 2);

void *allocate(size_t count, size_t size);

/* Element i becomes (rank + 1) * (1 + (variable + i) % WORKLOAD_PERIOD). */
void workload_fill(float *gradient, size_t count, size_t variable, int64_t rank);

/* Dies unless `value` is what `steps` steps by the mean of `workers` workers leave, give or
 * take `slack`. */
void workload_check(const float *value, size_t count, size_t variable, int64_t workers,
                    int64_t steps, float slack);

/* Prints the member "ends_ns" of a JSON object: when each step ended, by the monotonic clock. */
void workload_print_ends(const uint64_t *ends_ns, size_t count);

/* Two blocking sockets over loopback. With 0, the kernel chooses their buffers. */
void workload_connect(int *near, int *far, int buffer_bytes);
