/* The values that a worker gives to shards that have none: its initial ones, those in its arena, or
 * those of a checkpoint that other shards wrote, which it fetches first. */
#pragma once

#include "libworker/core/config.h"
#include "proto/tensors.h"

struct seeds {
    const struct client_config *config;
    struct seed_cursor {
        uint32_t next; /* of its chunks */
        struct gather gather;
    } * cursors; /* by shard */

    struct tensors **parts; /* of the checkpoint */
    uint32_t part_count, fetched_chunks;
    struct error failure; /* to read the last of them */
};

/* Makes room for the next part of a checkpoint of that packed job. */
int seeds_add_part(struct seeds *seeds, struct part part, const void *job, size_t job_size,
                   struct error *error);

/* A Piece of that part, or the Fetched that ends it. */
int seeds_receive(struct seeds *seeds, const struct frame *frame, struct error *error);

/* From the shard's `drained`: its next chunk, if there is one. */
void seeds_send(struct seeds *seeds, const struct remote *shard, bool from_arena);

void seeds_forget(struct seeds *seeds);
