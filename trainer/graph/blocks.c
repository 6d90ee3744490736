/* The largest block goes first, and each into the lowest gap that is free for all its life. */
#include "trainer/graph/blocks.h"

#include "proto/base/util.h"

#include <stdlib.h>
#include <string.h>

static int larger_first(const void *left, const void *right, void *context)
{
    const struct block *blocks = context;
    int a = *(const int *)left;
    int b = *(const int *)right;
    if (blocks[a].bytes != blocks[b].bytes)
        return blocks[a].bytes > blocks[b].bytes ? -1 : 1;
    return a - b;
}

static size_t end_of(const struct block *block)
{
    return block->offset + round_up(block->bytes, BLOCK_ALIGNMENT);
}

int blocks_place(struct block *blocks, int count, size_t *arena_bytes)
{
    /* The first `placed` of these are in the order of their offsets, and the rest of their size. */
    int *order = malloc((size_t)count * sizeof(*order));
    if (!order)
        return -1;
    for (int i = 0; i < count; i++)
        order[i] = i;
    qsort_r(order, (size_t)count, sizeof(*order), larger_first, blocks);

    *arena_bytes = 0;
    for (int placed = 0; placed < count; placed++) {
        int index = order[placed];
        struct block *block = &blocks[index];
        block->offset = 0;
        for (int i = 0; i < placed && blocks[order[i]].offset < end_of(block); i++) {
            const struct block *other = &blocks[order[i]];
            if (other->first <= block->last && block->first <= other->last)
                block->offset = max_u64(block->offset, end_of(other));
        }
        int at = placed;
        while (at > 0 && blocks[order[at - 1]].offset > block->offset)
            at--;
        memmove(&order[at + 1], &order[at], (size_t)(placed - at) * sizeof(*order));
        order[at] = index;
        *arena_bytes = max_u64(*arena_bytes, end_of(block));
    }
    free(order);
    return 0;
}
