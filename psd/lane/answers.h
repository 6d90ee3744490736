/* The outcomes of collectives on their way from a lane to one worker, and the blocks that hold
 * contributions and outcomes meanwhile. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"

/* Several answers may hold one. */
struct block {
    struct block *next_free;
    uint32_t holders, room;
    _Alignas(16) uint8_t bytes[];
};

/* Large ones are kept for the next piece, the last one first, so the few that are busy stay in the
 * cache. It starts as zeros but for its size. */
struct blocks {
    uint32_t piece_bytes;
    struct block *free;
    uint32_t free_count;
};

/* With one holder. NULL when out of memory. */
struct block *block_take(struct blocks *blocks, size_t size);
void block_release(struct blocks *blocks, struct block *block); /* which may be NULL */
void blocks_free(struct blocks *blocks);

struct answers {
    struct blocks *blocks;
    struct channel *channel;
    STAILQ_HEAD(, answer) queue;
    struct block *leaving;
    struct gather gather;
};

void answers_init(struct answers *answers, struct blocks *blocks, struct channel *channel);
void answers_free(struct answers *answers);

/* `block` is NULL for an outcome without a payload. Both return false when out of memory. */
bool answers_add(struct answers *answers, const Pb__Outcome *outcome, struct block *block,
                 size_t size);

/* It follows every outcome that was added before it. */
bool answers_add_gone(struct answers *answers, uint32_t rank, const char *name, const char *reason);

/* From the channel's `drained`. Returns whether it sent a payload. */
bool answers_send(struct answers *answers);
