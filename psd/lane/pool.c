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

bool inbox_open(struct inbox *inbox, struct pool *pool)
{
    *inbox = (struct inbox){.pool = pool, .block = pool_reserve(pool, 1) ? pool_take(pool) : NULL};
    return inbox->block != NULL;
}

void inbox_close(struct inbox *inbox)
{
    inbox_end_frame(inbox);
    if (inbox->block) {
        pool_give(inbox->pool, inbox->block);
        inbox->pool->unreserved++;
    }
    inbox->block = NULL;
}

void *inbox_swap(struct inbox *inbox)
{
    void *block = inbox->block;
    inbox->block = pool_take(inbox->pool);
    return block;
}

struct loan *inbox_lend(struct inbox *inbox)
{
    for (size_t i = 0; !inbox->loan && i < POOL_LOANS; i++) {
        if (inbox->pool->loans[i].users == 0) {
            inbox->loan = &inbox->pool->loans[i];
            *inbox->loan = (struct loan){inbox->block, 1};
        }
    }
    if (inbox->loan)
        inbox->loan->users++;
    return inbox->loan;
}

void pool_repay(struct pool *pool, struct loan **loan)
{
    if (*loan && --(*loan)->users == 0)
        pool_give(pool, (*loan)->block);
    *loan = NULL;
}

void inbox_end_frame(struct inbox *inbox)
{
    if (inbox->loan) {
        pool_repay(inbox->pool, &inbox->loan);
        inbox->block = pool_take(inbox->pool);
    }
}
