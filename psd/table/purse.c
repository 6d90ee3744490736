#include "psd/table/purse.h"

#include "proto/bounds.h"
#include "proto/pages.h"

/* With about what the allocator loses: by its classes of sizes, or for larger blocks by pages. */
static uint64_t real_bytes(size_t size_bytes)
{
    return size_bytes + min_u64(size_bytes / 8 + 64, 4 * KIB);
}

/* `bytes` wraps to give some back. */
static void count(struct purse *purse, uint64_t bytes)
{
    purse->bytes += bytes;
    purse->memory->used_bytes += bytes;
    if (purse->use == PURSE_CUT)
        purse->memory->cut_bytes += bytes;
    else if (purse->use == PURSE_SERVED)
        purse->memory->served_bytes += bytes;
}

bool purse_would_pass(const struct purse *purse, uint64_t bytes, unsigned mark)
{
    const struct row_memory *memory = purse->memory;
    if (purse->use == PURSE_SERVED)
        return memory->served_bytes + bytes >
               max_u64(memory->limit_bytes, memory->served_limit_bytes) / 32 * mark;
    return memory->used_bytes + bytes > memory->cut_bytes + memory->limit_bytes / 32 * mark;
}

void purse_serve(struct purse *purse)
{
    purse->use = PURSE_SERVED;
    purse->memory->served_bytes += purse->bytes;
}

void *purse_alloc(struct purse *purse, size_t size_bytes, enum claim claim)
{
    uint64_t bytes = real_bytes(size_bytes);
    if (claim == CLAIM_IF_ROOM && purse_would_pass(purse, bytes, 32))
        return NULL;
    count(purse, bytes);
    void *block = pages_alloc(size_bytes);
    if (!block)
        count(purse, -bytes);
    return block;
}

void purse_free(struct purse *purse, void *block, size_t size_bytes)
{
    if (!block)
        return;
    (purse->use == PURSE_CUT ? pages_free : pages_discard)(block, size_bytes);
    count(purse, -real_bytes(size_bytes));
}
