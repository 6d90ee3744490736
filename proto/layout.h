/* Where each element of a job lies: in a worker's arena, in a chunk, and on a shard.
 *
 * Variables lie end to end, each on a 64-byte boundary, and are cut into chunks of one size and a
 * remainder. The cut does not depend on the number of shards, so a checkpoint resumes on any
 * number. Each chunk in turn goes to the shard that holds least, which loads the shards evenly over
 * every stretch of the model. Each of a shard's arrays of optimizer state holds, end to end, the
 * chunks that have room in it. Only the anchor of proto/table.h is dealt otherwise. Checkpoints
 * rely on these rules: changing them makes a new format.
 */
#pragma once

#include "proto/spec.h"
#include "proto/wire.h"

#define LAYOUT_ALIGNMENT 16 /* elements */

/* The arena of values ends with this. Before a shard writes a value there, it says how far the job
 * has come, since it may die before its frame does. */
struct reach {
    _Atomic uint64_t horizon, position;
};

#define REACH_BYTES 64

static inline struct reach *reach_of(float *values, uint64_t arena_bytes)
{
    return (struct reach *)((char *)values + arena_bytes - REACH_BYTES);
}

struct chunk {
    uint64_t offset;                          /* in a worker's arena, in elements */
    uint64_t shard_offset;                    /* in its shard's values, */
    uint64_t state_offsets[MAX_STATE_ARRAYS]; /* and in each array of state that it has */
    uint32_t count;
    uint32_t variable;
    uint32_t shard_index; /* its place among its shard's chunks */
    uint16_t shard;
    uint8_t kind; /* enum variable_kind */
    struct updater updater;
};

struct extent {
    uint64_t offset, count; /* in elements */
    uint32_t first_chunk, chunk_count;
};

struct shard_share {
    uint64_t elements; /* with padding */
    uint64_t state_elements[MAX_STATE_ARRAYS];
    uint32_t chunk_count;
    uint32_t *numbers; /* of its chunks, by shard_index */
};

/* Its optimizer state, and `like_values` arrays of the values' size. */
static inline double share_bytes(const struct shard_share *share, double like_values)
{
    uint64_t state = share->state_elements[0] + share->state_elements[1];
    return ((double)share->elements * like_values + (double)state) * sizeof(float);
}

struct layout {
    struct chunk *chunks;
    struct extent *variables;
    struct shard_share *shares; /* one for each shard */
    uint32_t *numbers;          /* those of all shares */
    uint32_t chunk_count, variable_count, shard_count;
    uint32_t chunk_elements; /* of a full chunk */
    uint32_t frame_bytes;    /* the largest payload of a data frame */
    uint32_t staging_slots;  /* of that size, for collectives. A job that has some has no chunks */
    uint32_t first_anchor;   /* the chunk of a table's section 0; without tables, chunk_count */
    uint64_t row_room_at, row_room_bytes; /* in either arena, for rows on their way */
    uint64_t parameters;
    uint64_t arena_bytes; /* a multiple of every page size */
};

static inline uint8_t *layout_slot(const struct layout *layout, void *gradients, uint32_t slot)
{
    return (uint8_t *)gradients + (size_t)slot * layout->frame_bytes;
}

/* `spec` has passed spec_check(). */
int layout_init(struct layout *layout, const Pb__Job *spec, uint32_t shard_count,
                struct error *error);
void layout_free(struct layout *layout);

/* Deals one shard's chunks over its lanes by the same rule. Writes the numbers of the chunks of
 * `lane`, ascending, to `numbers`, which has room for all of the shard's, and returns how many. */
uint32_t layout_lane(const struct layout *layout, uint32_t shard, uint32_t lane,
                     uint32_t lane_count, uint32_t *numbers);

/* That of the trained variables' values. A change leads only from one version to the next, and in
 * async mode workers skip most. */
static inline enum wire_kind value_wire(const Pb__Job *spec)
{
    return spec->wire == WIRE_INT8 && spec->async ? WIRE_BF16 : (enum wire_kind)spec->wire;
}

/* The chunk's format on a connection whose trained variables travel as `wire`. */
static inline const struct wire *chunk_wire(const struct chunk *chunk, const struct wire *wire)
{
    return chunk->kind == VARIABLE_TRAINED ? wire : &wires[WIRE_FP32];
}
