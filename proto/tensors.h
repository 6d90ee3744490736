/* Everything that one shard holds of a job at one moment: its live state, a snapshot of that, or
 * the contents of a checkpoint file. */
#pragma once

#include "proto/layout.h"
#include "proto/point.h"

#define MAX_TENSOR_ARRAYS (1 + MAX_STATE_ARRAYS)

struct tensors {
    struct part part;
    struct packed_spec job;
    struct layout layout; /* of the job, over part.count shards */

    /* The values, then each array of optimizer state. tensors_chunk() finds a chunk in them. */
    float *arrays[MAX_TENSOR_ARRAYS];
    unsigned array_count;
    uint64_t elements; /* of the values */

    bool borrowed; /* all but `part` belongs to other tensors */

    /* These go by a chunk's shard_index. */
    uint32_t chunk_count;
    uint32_t *numbers; /* in the layout */
    uint64_t *updates; /* how often the optimizer has been applied */
};

/* Unpacks and checks the job, and makes arrays of zeros for `part`. Refuses a share of the job
 * whose arrays would take over `max_bytes`, before allocating them. */
struct tensors *tensors_create(struct part part, const void *job, size_t job_size,
                               uint64_t max_bytes, struct error *error);

/* `of` under another part, without a copy. It must outlive the result. NULL when out of memory. */
struct tensors *tensors_borrow(const struct tensors *of, struct part part);

/* Leaves only the values. */
void tensors_drop_state(struct tensors *tensors);

uint64_t tensors_array_elements(const struct tensors *tensors, unsigned array);
uint64_t tensors_bytes(const struct tensors *tensors);

/* How many of the arrays hold something of this chunk. They are the first. */
static inline unsigned tensors_chunk_arrays(const struct tensors *tensors,
                                            const struct chunk *chunk)
{
    return (unsigned)min_u64(tensors->array_count, 1U + chunk->updater.arrays);
}

static inline float *tensors_chunk(const struct tensors *tensors, const struct chunk *chunk,
                                   unsigned array)
{
    return tensors->arrays[array] + (array ? chunk->state_offsets[array - 1] : chunk->shard_offset);
}

/* Whether two parts can be of one upload. Those of other jobs go by their models alone. */
bool tensors_fit_together(const struct tensors *a, const struct tensors *b);

/* The refusal of a job that is too large. */
int tensors_check_size(double bytes, uint64_t max_bytes, struct error *error);

/* `tensors` may be NULL. */
void tensors_destroy(struct tensors *tensors);

/* Copies one chunk between two copies of the same part of the same model, as far as `to` has
 * its arrays. */
void tensors_copy_chunk(struct tensors *to, const struct tensors *from, const struct chunk *chunk);
