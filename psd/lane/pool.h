/* Blocks of one size that serve in turn as receive buffers and as accumulators. A block is reserved
 * for each user beforehand, so taking one cannot fail, and the last one given back is taken next,
 * so the few that are busy stay in the cache. */
#ifndef PSD_LANE_POOL_H
#define PSD_LANE_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Starts as zeros and a block size. */
struct pool {
    size_t block_bytes;
    size_t unreserved;
    void *free_blocks;
    struct pool_region *regions;
};

/* Returns false when out of memory. */
bool pool_reserve(struct pool *pool, size_t count);
void pool_unreserve(struct pool *pool, size_t count);

void *pool_take(struct pool *pool);
void pool_give(struct pool *pool, void *block);

void pool_free(struct pool *pool);

#endif
