#include "proto/piece.h"

#include <string.h>

void piece_announce(const struct tensors *tensors, struct point point, bool parting,
                    struct channel *channel)
{
    Pb__Point where = point_message(point);
    Pb__Contents contents = PB__CONTENTS__INIT;
    contents.point = &where;
    contents.parting = parting;
    contents.chunks = tensors->chunk_count;
    channel_send_copy(channel, &contents.base, tensors->job.bytes, tensors->job.size);
}

int piece_expect(struct tensors **tensors, const struct frame *frame, struct error *error)
{
    struct tensors *made =
        tensors_create((*tensors)->part, frame->payload, frame->payload_size, UINT64_MAX, error);
    if (!made || spec_compare_model((*tensors)->job.spec, made->job.spec, error) < 0) {
        tensors_destroy(made);
        return -1;
    }
    tensors_destroy(*tensors);
    *tensors = made;
    return 0;
}

void piece_send(const struct tensors *tensors, uint32_t index, unsigned array_count,
                struct channel *channel, struct gather *gather)
{
    Pb__Piece piece = PB__PIECE__INIT;
    piece.chunk = tensors->numbers[index];
    piece.updates = tensors->updates[index];
    const struct chunk *chunk = &tensors->layout.chunks[piece.chunk];
    gather->count = gather->size = 0;
    for (unsigned i = 0; i < min_u64(array_count, tensors_chunk_arrays(tensors, chunk)); i++)
        gather_add(gather, tensors_chunk(tensors, chunk, i), chunk->count * sizeof(float));
    channel_send_gather(channel, &piece.base, gather);
}

static void start_state(struct tensors *tensors, const struct chunk *chunk)
{
    const Pb__Job *spec = tensors->job.spec;
    float sum = (float)spec_optimizer(spec, spec->variables[chunk->variable]->group).initial_sum;
    for (uint32_t i = 0; sum != 0 && i < chunk->count; i++)
        tensors_chunk(tensors, chunk, 1)[i] = sum;
}

int piece_store(struct tensors *tensors, uint32_t index, const struct frame *frame,
                struct error *error)
{
    const Pb__Piece *piece = frame->header;
    if (index >= tensors->chunk_count || piece->chunk != tensors->numbers[index])
        return error_set(error, "it sent chunk %u out of turn", piece->chunk);
    const struct chunk *chunk = &tensors->layout.chunks[piece->chunk];
    size_t size = chunk->count * sizeof(float);
    unsigned arrays = tensors_chunk_arrays(tensors, chunk);
    if (frame->payload_size != size && frame->payload_size != size * arrays)
        return error_set(error, "it sent %zu bytes for a chunk of %zu", frame->payload_size, size);
    for (unsigned i = 0; i < frame->payload_size / size; i++)
        memcpy(tensors_chunk(tensors, chunk, i), frame->payload + i * size, size);
    if (arrays > 1 && frame->payload_size == size)
        start_state(tensors, chunk);
    tensors->updates[index] = piece->updates;
    return 0;
}
