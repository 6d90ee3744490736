#include "proto/piece.h"

#include <string.h>

void piece_send(const struct tensors *tensors, uint32_t index, unsigned array_count,
                struct channel *channel, struct gather *gather)
{
    Pb__Piece piece = PB__PIECE__INIT;
    piece.chunk = tensors->numbers[index];
    piece.updates = tensors->updates[index];
    const struct chunk *chunk = &tensors->layout.chunks[piece.chunk];
    gather->count = gather->size = 0;
    for (unsigned i = 0; i < array_count; i++)
        gather_add(gather, tensors->arrays[i] + chunk->shard_offset, chunk->count * sizeof(float));
    channel_send_gather(channel, &piece.base, gather);
}

int piece_store(struct tensors *tensors, uint32_t index, const struct frame *frame,
                struct error *error)
{
    const Pb__Piece *piece = frame->header;
    if (index >= tensors->chunk_count || piece->chunk != tensors->numbers[index])
        return error_set(error, "it sent chunk %u out of turn", piece->chunk);
    const struct chunk *chunk = &tensors->layout.chunks[piece->chunk];
    size_t size = chunk->count * sizeof(float);
    if (frame->payload_size != size && frame->payload_size != size * tensors->array_count)
        return error_set(error, "it sent %zu bytes for a chunk of %zu", frame->payload_size, size);
    for (size_t i = 0; i < frame->payload_size / size; i++)
        memcpy(tensors->arrays[i] + chunk->shard_offset, frame->payload + i * size, size);
    tensors->updates[index] = piece->updates;
    return 0;
}
