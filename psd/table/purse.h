/* Memory that counts against a shard's limit for rows. */
#pragma once

#include "psd/table/types.h"

enum claim {
    CLAIM_IF_ROOM, /* fails at the limit */
    CLAIM_ANYWAY,  /* fails only when the process has no memory */
};

enum purse_use {
    PURSE_SERVED,
    PURSE_REPLICA,
    PURSE_CUT,
};

/* One owner's part of it. */
struct purse {
    struct row_memory *memory;
    enum purse_use use;
    uint64_t bytes;
};

static inline struct purse purse_of(const struct shelf_config *config)
{
    return (struct purse){config->memory, .use = config->of_replica ? PURSE_REPLICA : PURSE_SERVED};
}

/* Whether so many more bytes, and all that may keep this owner from them, pass `mark` 32nds of the
 * limit. */
bool purse_would_pass(const struct purse *purse, uint64_t bytes, unsigned mark);

/* A replica's becomes a served shelf's. */
void purse_serve(struct purse *purse);

/* Zeroed, and aligned to a cache line. NULL if the claim fails. */
void *purse_alloc(struct purse *purse, size_t size_bytes, enum claim claim);
void purse_free(struct purse *purse, void *block, size_t size_bytes); /* `block` may be NULL */
