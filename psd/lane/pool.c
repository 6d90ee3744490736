#include "psd/lane/pool.h"

#include <stdlib.h>
#include <string.h>

#include "proto/pages.h"

struct pool_region {
    struct pool_region *next;
    char *pages;
    size_t size_bytes;
};

bool pool_reserve(struct pool *pool, size_t count)
{
    if (count <= pool->unreserved) {
        pool->unreserved -= count;
        return true;
    }
    struct pool_region *region = malloc(sizeof *region);
    char *pages = region ? pages_alloc(count * pool->block_bytes) : NULL;
    if (!pages) {
        free(region);
        return false;
    }
    *region = (struct pool_region){pool->regions, pages, count * pool->block_bytes};
    pool->regions = region;
    for (size_t i = count; i-- > 0;)
        pool_give(pool, pages + i * pool->block_bytes);
    return true;
}

void pool_unreserve(struct pool *pool, size_t count)
{
    pool->unreserved += count;
}

void *pool_take(struct pool *pool)
{
    void *block = pool->free_blocks;
    memcpy(&pool->free_blocks, block, sizeof block);
    return block;
}

void pool_give(struct pool *pool, void *block)
{
    memcpy(block, &pool->free_blocks, sizeof block);
    pool->free_blocks = block;
}

void pool_free(struct pool *pool)
{
    while (pool->regions) {
        struct pool_region *region = pool->regions;
        pool->regions = region->next;
        pages_free(region->pages, region->size_bytes);
        free(region);
    }
}
