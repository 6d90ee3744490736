/* Get and Put: a worker reads a chunk's optimizer state, or overwrites the chunk before its first
 * update. Neither is on the hot path. */
#include <string.h>

#include "proto/base/bf16.h"
#include "psd/lane/lane_state.h"

/* ---- Get */

static int receive_get(struct peer *peer, const Pb__Get *get, struct error *error)
{
    const struct lane *lane = peer->lane;
    if (get->chunk >= lane->slot_count || lane->slots[get->chunk].chunk->kind != VARIABLE_TRAINED)
        return error_set(error, "it asked for optimizer state that does not exist");
    bitset_add(&peer->gets, get->chunk);
    channel_wake(peer->channel);
    return 0;
}

void transfers_send_got(struct peer *peer)
{
    if (peer->gets.count == 0)
        return;
    const struct tensors *live = peer->lane->config.live;
    Pb__Got got = PB__GOT__INIT;
    got.chunk = bitset_pop(&peer->gets);
    const struct chunk *chunk = peer->lane->slots[got.chunk].chunk;
    got.updates = live->updates[chunk->shard_index];
    for (unsigned i = 1; i < live->array_count; i++)
        gather_add(&peer->gather, live->arrays[i] + chunk->shard_offset,
                   chunk->count * sizeof(float));
    peer_begin_sending(peer, got.chunk);
    channel_send_gather(peer->channel, &got.base, &peer->gather);
}

/* ---- Put */

static int check_put(const struct peer *peer, const struct frame *frame, struct error *error)
{
    const struct lane *lane = peer->lane;
    const Pb__Put *put = frame->header;
    if (put->chunk >= lane->slot_count)
        return error_set(error, "it put a chunk that does not exist");
    const struct chunk *chunk = lane->slots[put->chunk].chunk;
    if ((put->has_state && chunk->kind != VARIABLE_TRAINED) || put->updates >= MAX_COUNTER / 2)
        return error_set(error, "it put optimizer state that cannot exist");
    if (peer->flags[put->chunk] & GRANTED)
        return error_set(error, "it put a chunk whose value it still awaits");
    size_t arrays = (put->has_value ? 1 : 0) + (put->has_state ? spec_slots(lane->spec) : 0);
    size_t size = arrays * chunk->count * sizeof(float);
    if (frame->payload_size != size)
        return error_set(error, "it sent %zu bytes for a chunk of %zu", frame->payload_size, size);
    return 0;
}

void *transfers_route_put(struct peer *peer, const struct frame *frame, struct error *error)
{
    if (check_put(peer, frame, error) < 0)
        return NULL;
    peer->put = malloc(frame->payload_size);
    if (!peer->put)
        error_format(error, "out of memory for its frame");
    return peer->put;
}

/* Once a step has closed, workers have seen its value, even if nobody changed it. */
static bool is_untouched(const struct lane *lane, const struct slot *slot)
{
    return lane->config.live->part.point.step == 0 && !slot->updated &&
           (slot->version == 0 || slot->version == NEVER);
}

static void overwrite(struct lane *lane, struct slot *slot, const Pb__Put *put, const float *from)
{
    struct tensors *live = lane->config.live;
    const struct chunk *chunk = slot->chunk;
    unsigned end = put->has_state ? live->array_count : 1;
    slot_copy(lane, slot);
    slot_evict_readers(lane, slot);
    for (unsigned i = put->has_value ? 0 : 1; from && i < end; i++, from += chunk->count)
        memcpy(live->arrays[i] + chunk->shard_offset, from, chunk->count * sizeof *from);
    if (put->has_state)
        live->updates[chunk->shard_index] = put->updates;
    if (lane->spec->wire && chunk_narrows(chunk))
        bf16_narrow(lane->config.narrowed + chunk->shard_offset,
                    live->arrays[0] + chunk->shard_offset, chunk->count);
}

static int receive_put(struct peer *peer, const struct frame *frame, struct error *error)
{
    struct lane *lane = peer->lane;
    const Pb__Put *put = frame->header;
    if (frame->payload_size == 0 && check_put(peer, frame, error) < 0)
        return -1;
    if (peer->put && !lane->kernels->is_finite(peer->put, frame->payload_size / sizeof(float)))
        return error_set(error, "it put numbers that are not finite");
    struct slot *slot = &lane->slots[put->chunk];
    if (lane->sealed && is_untouched(lane, slot)) {
        lane->any_paused = true;
        return FRAME_LATER;
    }
    if (is_untouched(lane, slot))
        overwrite(lane, slot, put, peer->put);
    free(peer->put);
    peer->put = NULL;
    peer->flags[put->chunk] |= GRANTED;
    slot_offer(lane, slot, peer);
    return 0;
}

int transfers_receive_from(struct peer *peer, const struct frame *frame, struct error *error)
{
    return frame->type == MESSAGE_GET ? receive_get(peer, frame->header, error)
                                      : receive_put(peer, frame, error);
}
