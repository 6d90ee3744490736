#include "proto/scratch.h"

#include <stdalign.h>
#include <stdlib.h>

#include "proto/base/util.h"

struct scratch_block {
    struct scratch_block *next;
    size_t size, used;
    alignas(8) uint8_t bytes[];
};

static void *take(void *context, size_t size)
{
    struct scratch *scratch = context;
    size = round_up(size, 8);
    if (size > scratch->left_bytes)
        return NULL;
    struct scratch_block *block = scratch->blocks;
    if (!block || block->size - block->used < size) {
        size_t wanted = max_u64(size, min_u64(block ? 2 * block->size : 1024, scratch->left_bytes));
        block = malloc(sizeof *block + wanted);
        if (!block)
            return NULL;
        *block = (struct scratch_block){.next = scratch->blocks, .size = wanted};
        scratch->blocks = block;
    }
    scratch->left_bytes -= size;
    block->used += size;
    return block->bytes + block->used - size;
}

static void keep(void *context UNUSED, void *pointer UNUSED)
{
}

static void free_blocks(struct scratch_block *block)
{
    while (block) {
        struct scratch_block *next = block->next;
        free(block);
        block = next;
    }
}

void *scratch_unpack(struct scratch *scratch, const ProtobufCMessageDescriptor *descriptor,
                     const void *bytes, size_t size, size_t limit_bytes)
{
    if (scratch->blocks) {
        free_blocks(scratch->blocks->next);
        scratch->blocks->next = NULL;
        scratch->blocks->used = 0;
    }
    scratch->left_bytes = limit_bytes;
    ProtobufCAllocator allocator = {take, keep, scratch};
    return protobuf_c_message_unpack(descriptor, &allocator, size, bytes);
}

void scratch_free(struct scratch *scratch)
{
    free_blocks(scratch->blocks);
    scratch->blocks = NULL;
}
