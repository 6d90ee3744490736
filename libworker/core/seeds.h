/* The values that a worker gives to shards that have none: its initial ones, those in its arena, or
 * those of a checkpoint that other shards wrote, which it fetches first. */
#pragma once

#include "libworker/core/config.h"
#include "proto/tensors.h"

/* The first so many of a checkpoint. */
struct stored_parts {
    struct tensors **parts;
    uint32_t count;
    struct point point;
};

void stored_parts_free(struct stored_parts *stored);

struct seeds {
    const struct client_config *config;
    struct seed_cursor {
        uint32_t next; /* of its chunks */
        struct gather gather;
    } * cursors; /* by shard */

    struct stored_parts fetched;
    uint32_t fetched_chunks;
    struct error failure; /* to read the last of them */
};

/* Makes room for the next part of a checkpoint of that packed job. */
int seeds_add_part(struct seeds *seeds, struct part part, const void *job, size_t job_size,
                   struct error *error);

/* The Contents or a Piece of that part, or the Fetched that ends it. */
int seeds_receive(struct seeds *seeds, const struct frame *frame, struct error *error);

/* From the shard's `drained`: its next chunk, if there is one. */
void seeds_send(struct seeds *seeds, const struct remote *shard, bool from_arena);

/* Whether the parts are of one upload, where that matters. */
bool seeds_fit_together(const struct seeds *seeds);
struct stored_parts seeds_take_fetched(struct seeds *seeds);

void seeds_forget(struct seeds *seeds);
