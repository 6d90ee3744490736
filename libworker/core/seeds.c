#include "libworker/core/seeds.h"

#include <stdlib.h>

#include "proto/piece.h"

static float zeros[MAX_CHUNK_BYTES / sizeof(float)];

int seeds_add_part(struct seeds *seeds, struct part part, const void *job, size_t job_size,
                   struct error *error)
{
    if (!seeds->fetched.parts &&
        !(seeds->fetched.parts = calloc(part.count, sizeof *seeds->fetched.parts)))
        return error_set(error, "out of memory");
    seeds->fetched_chunks = 0;
    seeds->fetched.parts[seeds->fetched.count] =
        tensors_create(part, job, job_size, UINT64_MAX, error);
    return seeds->fetched.parts[seeds->fetched.count++] ? 0 : -1;
}

int seeds_receive(struct seeds *seeds, const struct frame *frame, struct error *error)
{
    struct tensors *part = seeds->fetched.parts[seeds->fetched.count - 1];
    if (frame->type == MESSAGE_CONTENTS)
        return seeds->fetched_chunks
                   ? frame_unexpected(frame, error)
                   : piece_expect(&seeds->fetched.parts[seeds->fetched.count - 1], frame, error);
    if (frame->type == MESSAGE_PIECE)
        return piece_store(part, seeds->fetched_chunks++, frame, error);
    error_format(&seeds->failure, "%s", ((const Pb__Fetched *)frame->header)->failure);
    if (!seeds->failure.text[0] && seeds->fetched_chunks != part->chunk_count)
        return error_set(error, "it sent only part of a checkpoint");
    return 0;
}

static const float *initial_values(const struct client_config *config, const struct chunk *chunk)
{
    const float *initial = config->initial[chunk->variable];
    return initial ? initial + (chunk->offset - config->layout->variables[chunk->variable].offset)
                   : zeros;
}

void seeds_send(struct seeds *seeds, const struct remote *shard, bool from_arena)
{
    const struct client_config *config = seeds->config;
    const struct layout *layout = config->layout;
    struct seed_cursor *cursor = &seeds->cursors[shard->index];
    if (cursor->next == layout->shares[shard->index].chunk_count)
        return;
    Pb__Piece piece = PB__PIECE__INIT;
    piece.chunk = layout->shares[shard->index].numbers[cursor->next++];
    if (seeds->fetched.parts) {
        const struct chunk *stored = &seeds->fetched.parts[0]->layout.chunks[piece.chunk];
        const struct tensors *part = seeds->fetched.parts[stored->shard];
        piece_send(part, stored->shard_index, part->array_count, shard->channel, &cursor->gather);
        return;
    }
    const struct chunk *chunk = &layout->chunks[piece.chunk];
    cursor->gather.count = cursor->gather.size = 0;
    gather_add(&cursor->gather,
               from_arena ? config->values + chunk->offset : initial_values(config, chunk),
               chunk->count * sizeof(float));
    channel_send_gather(shard->channel, &piece.base, &cursor->gather);
}

bool seeds_fit_together(const struct seeds *seeds)
{
    struct tensors *const *parts = seeds->fetched.parts;
    return tensors_fit_together(parts[0], parts[seeds->fetched.count - 1]);
}

struct stored_parts seeds_take_fetched(struct seeds *seeds)
{
    struct stored_parts fetched = seeds->fetched;
    seeds->fetched = (struct stored_parts){0};
    return fetched;
}

void stored_parts_free(struct stored_parts *stored)
{
    while (stored->count > 0)
        tensors_destroy(stored->parts[--stored->count]);
    free(stored->parts);
    stored->parts = NULL;
}

void seeds_forget(struct seeds *seeds)
{
    stored_parts_free(&seeds->fetched);
    for (uint32_t i = 0; i < seeds->config->layout->shard_count; i++)
        seeds->cursors[i].next = 0;
}
