/* Blocks of one size that serve in turn as receive buffers and as accumulators. A block is reserved
 * for each user beforehand, so taking one cannot fail, and the last one given back is taken next,
 * so the few that are busy stay in the cache. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define POOL_LOANS 8

/* A receive buffer that is kept beyond its frame, because first gradients of steps lie in it. */
struct loan {
    void *block;
    unsigned users;
};

/* Starts as zeros and a block size. */
struct pool {
    size_t block_bytes;
    size_t unreserved;
    void *free_blocks;
    struct pool_region *regions;
    struct loan loans[POOL_LOANS];
};

/* A connection's receive buffer. Starts as zeros, with no block. */
struct inbox {
    struct pool *pool;
    void *block;
    struct loan *loan; /* of that block, during a frame */
};

/* Returns false when out of memory. */
bool pool_reserve(struct pool *pool, size_t count);

void *pool_take(struct pool *pool);
void pool_give(struct pool *pool, void *block);

void pool_free(struct pool *pool);

/* Returns false when out of memory. */
bool inbox_open(struct inbox *inbox, struct pool *pool);
void inbox_close(struct inbox *inbox);

/* The caller, who has reserved one, takes the block, and the inbox gets another. */
void *inbox_swap(struct inbox *inbox);

/* The block stays as it is until pool_repay(). NULL if too many do. The caller has reserved a block
 * for each loan that it may hold at once. */
struct loan *inbox_lend(struct inbox *inbox);
void pool_repay(struct pool *pool, struct loan **loan); /* which may be NULL, and is afterwards */

/* The inbox gets another block if this one is lent. */
void inbox_end_frame(struct inbox *inbox);
