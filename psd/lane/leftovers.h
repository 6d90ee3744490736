/* What a lane has rounded away from the int8 outcomes of one worker's sums, for the next sum of the
 * same buffer. That worker says which buffer a piece is of, and how much is worth keeping. */
#pragma once

#include <stdint.h>
#include <sys/queue.h>

/* Starts as zeros. */
struct leftovers {
    TAILQ_HEAD(, leftover) all; /* the least recently used first */
    struct leftover **buckets;
    uint64_t kept; /* elements */
};

/* The residual of that piece, which begins as zeros and is valid until the next call. The oldest
 * go while there are more than `most` elements. NULL when out of memory. */
float *leftovers_of(struct leftovers *leftovers, uint64_t site, uint32_t piece, uint32_t count,
                    uint64_t most);
void leftovers_free(struct leftovers *leftovers);
