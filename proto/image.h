/* Everything that one shard holds of a job at one moment: its live state, a snapshot of that, or
 * the contents of a checkpoint file. */
#ifndef PSD_PROTO_IMAGE_H
#define PSD_PROTO_IMAGE_H

#include "proto/layout.h"
#include "proto/point.h"

#define IMAGE_MAX_ARRAYS 3

struct image {
    struct part part;
    struct job job;
    struct layout layout; /* of the job, over part.count shards */

    /* The values, then each array of optimizer state. A chunk lies at its shard_offset. */
    float *arrays[IMAGE_MAX_ARRAYS];
    unsigned array_count;
    uint64_t elements; /* in each array */

    bool borrowed; /* all but `part` is another image's */

    /* These go by a chunk's shard_index. */
    uint32_t chunk_count;
    uint32_t *numbers; /* in the layout */
    uint64_t *updates; /* how often the optimizer has been applied */
};

/* Unpacks and checks the job, and makes arrays of zeros for `part`. Refuses a share of the job
 * whose arrays would take over `max_bytes`, before allocating them. */
struct image *image_create(struct part part, const void *job, size_t job_size, uint64_t max_bytes,
                           struct error *error);

/* `of` under another part, without a copy. It must outlive the result. NULL when out of memory. */
struct image *image_borrow(const struct image *of, struct part part);

/* Leaves only the values. */
void image_drop_state(struct image *image);

static inline uint64_t image_bytes(const struct image *image)
{
    return image->elements * sizeof(float) * image->array_count;
}

/* The refusal of a job that is too large. */
int image_check_size(double bytes, uint64_t max_bytes, struct error *error);

/* `image` may be NULL. */
void image_destroy(struct image *image);

/* Copies one chunk between two images of the same part of the same model, as far as `to` has
 * its arrays. */
void image_copy_chunk(struct image *to, const struct image *from, const struct chunk *chunk);

#endif
