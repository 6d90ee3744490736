#include "psd/lane/get_put.h"

#include <string.h>

bool get_put_init(struct get_put *stream, struct slots *slots, struct peer *peer)
{
    *stream = (struct get_put){.slots = slots, .peer = peer};
    return bitset_init(&stream->gets, slots->holdings->count);
}

void get_put_free(struct get_put *stream)
{
    bitset_free(&stream->gets);
    free(stream->put);
}

/* ---- Get */

static int receive_get(struct get_put *stream, const Pb__Get *get, struct error *error)
{
    const struct holdings *holdings = stream->slots->holdings;
    if (get->chunk >= holdings->count || holdings->at[get->chunk].chunk->kind != VARIABLE_TRAINED)
        return error_set(error, "it asked for optimizer state that does not exist");
    bitset_add(&stream->gets, get->chunk);
    channel_wake(stream->peer->port.channel);
    return 0;
}

void get_put_send(struct get_put *stream)
{
    if (stream->gets.count == 0)
        return;
    Pb__Got got = PB__GOT__INIT;
    got.chunk = bitset_pop(&stream->gets);
    got.updates = *stream->slots->holdings->at[got.chunk].updates;
    peer_add_state(stream->peer, got.chunk);
    channel_send_gather(stream->peer->port.channel, &got.base, &stream->peer->port.gather);
}

/* ---- Put */

static int check_put(const struct get_put *stream, const struct frame *frame, struct error *error)
{
    const struct holdings *holdings = stream->slots->holdings;
    const Pb__Put *put = frame->header;
    if (put->chunk >= holdings->count)
        return error_set(error, "it put a chunk that does not exist");
    const struct chunk *chunk = holdings->at[put->chunk].chunk;
    if ((put->has_state && chunk->kind != VARIABLE_TRAINED) || put->updates >= MAX_COUNTER / 2)
        return error_set(error, "it put optimizer state that cannot exist");
    if (stream->peer->flags[put->chunk] & PEER_GRANTED)
        return error_set(error, "it put a chunk whose value it still awaits");
    size_t arrays = (put->has_value ? 1 : 0) + (put->has_state ? chunk->updater.arrays : 0);
    size_t size = arrays * chunk->count * sizeof(float);
    if (frame->payload_size != size)
        return error_set(error, "it sent %zu bytes for a chunk of %zu", frame->payload_size, size);
    return 0;
}

void *get_put_route(struct get_put *stream, const struct frame *frame, struct error *error)
{
    if (check_put(stream, frame, error) < 0)
        return NULL;
    stream->put = malloc(frame->payload_size);
    if (!stream->put)
        error_format(error, "out of memory for its frame");
    return stream->put;
}

/* Once a step has closed, workers have seen its value, even if nobody changed it. */
static bool is_untouched(const struct slots *slots, const struct slot *slot)
{
    return slots->holdings->live->part.point.step == 0 && !slot->updated &&
           (slot->version == 0 || slot->version == NEVER);
}

static void overwrite(struct slots *slots, const Pb__Put *put, const float *from)
{
    struct holding *holding = &slots->holdings->at[put->chunk];
    unsigned end = 1U + (put->has_state ? holding->chunk->updater.arrays : 0);
    slot_before_change(slots, put->chunk);
    for (unsigned i = put->has_value ? 0 : 1; from && i < end; i++, from += holding->chunk->count)
        memcpy(holding_array(slots->holdings, put->chunk, i), from, holding_bytes(holding));
    if (put->has_state)
        *holding->updates = put->updates;
    shown_restart(&holding->shown, holding->value, holding->chunk->count);
}

static int receive_put(struct get_put *stream, const struct frame *frame, struct error *error)
{
    struct slots *slots = stream->slots;
    const Pb__Put *put = frame->header;
    if (frame->payload_size == 0 && check_put(stream, frame, error) < 0)
        return -1;
    if (stream->put &&
        !slots->holdings->kernels->is_finite(stream->put, frame->payload_size / sizeof(float)))
        return error_set(error, "it put numbers that are not finite");
    if (is_untouched(slots, &slots->at[put->chunk])) {
        if (slots->keeper->sealed || slot_is_held(slots, put->chunk))
            return FRAME_LATER;
        overwrite(slots, put, stream->put);
        feeder_note_overwrite(slots->feeder, put->chunk);
        slot_withhold(slots, put->chunk);
    }
    free(stream->put);
    stream->put = NULL;
    slot_pull(slots, put->chunk, stream->peer);
    return 0;
}

int get_put_receive(struct get_put *stream, const struct frame *frame, struct error *error)
{
    return frame->type == MESSAGE_GET ? receive_get(stream, frame->header, error)
                                      : receive_put(stream, frame, error);
}
