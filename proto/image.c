#include "proto/image.h"

#include <stdlib.h>
#include <string.h>

#include "proto/pages.h"

static int allocate_arrays(struct image *image)
{
    image->numbers = calloc(image->chunk_count + 1, sizeof *image->numbers);
    image->updates = calloc(image->chunk_count + 1, sizeof *image->updates);
    if (!image->numbers || !image->updates)
        return -1;
    layout_lane(&image->layout, image->part.index, 0, 1, image->numbers);
    for (unsigned i = 0; i < image->array_count; i++) {
        image->arrays[i] = pages_alloc(image->elements * sizeof(float));
        if (!image->arrays[i])
            return -1;
    }
    return 0;
}

int image_check_size(double bytes, uint64_t max_bytes, struct error *error)
{
    if (bytes <= (double)max_bytes)
        return 0;
    return error_set(error,
                     "its share of the job needs %.1f MiB, and its limit is %.1f MiB; use more "
                     "shards, or raise psd's --max-memory",
                     bytes / MIB, (double)max_bytes / MIB);
}

static int fill(struct image *image, uint64_t max_bytes, struct error *error)
{
    if (layout_init(&image->layout, image->job.spec, image->part.count, error) < 0)
        return -1;
    image->array_count = 1 + job_slots(image->job.spec);
    image->elements = image->layout.shares[image->part.index].elements;
    image->chunk_count = image->layout.shares[image->part.index].chunk_count;
    double bytes = (double)image->elements * sizeof(float) * image->array_count;
    if (image_check_size(bytes, max_bytes, error) < 0)
        return -1;
    if (allocate_arrays(image) < 0)
        return error_set(error, "out of memory for %.1f MiB of the job", bytes / MIB);
    return 0;
}

struct image *image_create(struct part part, const void *job, size_t job_size, uint64_t max_bytes,
                           struct error *error)
{
    struct image *image = calloc(1, sizeof *image);
    if (!image) {
        error_format(error, "out of memory");
        return NULL;
    }
    image->part = part;
    if (job_unpack(&image->job, job, job_size, error) < 0 || fill(image, max_bytes, error) < 0) {
        image_destroy(image);
        return NULL;
    }
    return image;
}

struct image *image_borrow(const struct image *of, struct part part)
{
    struct image *image = malloc(sizeof *image);
    if (image) {
        *image = *of;
        image->part = part;
        image->borrowed = true;
    }
    return image;
}

void image_drop_state(struct image *image)
{
    while (image->array_count > 1)
        pages_free(image->arrays[--image->array_count], image->elements * sizeof(float));
}

void image_destroy(struct image *image)
{
    if (!image || image->borrowed) {
        free(image);
        return;
    }
    for (unsigned i = 0; i < image->array_count; i++)
        pages_free(image->arrays[i], image->elements * sizeof(float));
    free(image->numbers);
    free(image->updates);
    layout_free(&image->layout);
    job_free(&image->job);
    free(image);
}

void image_copy_chunk(struct image *to, const struct image *from, const struct chunk *chunk)
{
    unsigned arrays = chunk->kind == VARIABLE_TRAINED ? to->array_count : 1;
    for (unsigned i = 0; i < arrays; i++)
        memcpy(to->arrays[i] + chunk->shard_offset, from->arrays[i] + chunk->shard_offset,
               chunk->count * sizeof(float));
    to->updates[chunk->shard_index] = from->updates[chunk->shard_index];
}
