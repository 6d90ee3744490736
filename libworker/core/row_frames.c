#include "libworker/core/row_frames.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static size_t floats_of(const struct row_parcel *parcel, uint32_t rows)
{
    return (size_t)rows * parcel->errand->set->width;
}

static float *rows_of(const struct row_parcel *parcel)
{
    return parcel->errand->rows + floats_of(parcel, parcel->first);
}

static uint64_t *hashes_of(const struct row_parcel *parcel)
{
    return (uint64_t *)parcel->errand->out.memory + parcel->first;
}

static uint64_t place_in(const struct stretch *stretch, const void *memory)
{
    return stretch->at + (uint64_t)((const uint8_t *)memory - (const uint8_t *)stretch->memory);
}

static void add_bytes(struct payload *payload, const void *bytes, size_t size)
{
    if (size > 0)
        gather_add(&payload->gather, bytes, size);
}

static void begin_span(const struct row_frames *frames, const struct link *link,
                       struct payload *payload, enum span_kind kind,
                       const struct row_parcel *parcel)
{
    span_begin(frames->config->tracer, &payload->span, kind, parcel->errand->step,
               (uint32_t)frames->config->spec->n_variables + parcel->errand->set->table);
    payload->span.lane = (uint16_t)link->lane;
    payload->span.bytes = (uint32_t)(floats_of(parcel, parcel->count) * sizeof(float));
}

/* ---- Out */

static void send_frame(const struct link *link, const ProtobufCMessage *header,
                       struct payload *payload)
{
    if (payload->gather.size > 0)
        channel_send_gather(link->channel, header, &payload->gather);
    else
        channel_send(link->channel, header);
}

static void send_lookup(const struct link *link, const struct row_parcel *parcel,
                        struct payload *payload)
{
    const struct errand *errand = parcel->errand;
    Pb__Lookup lookup = PB__LOOKUP__INIT;
    lookup.table = errand->set->table;
    lookup.count = parcel->count;
    lookup.step = parcel->step;
    lookup.creates = parcel->creates;
    lookup.since = parcel->since;
    lookup.narrow = parcel->narrow;
    if (parcel->mapped) {
        lookup.hashes_at = place_in(&errand->out, hashes_of(parcel));
        lookup.rows_at = place_in(&errand->in, rows_of(parcel));
    } else {
        add_bytes(payload, hashes_of(parcel), parcel->count * sizeof(uint64_t));
    }
    send_frame(link, &lookup.base, payload);
}

static void send_push(const struct link *link, const struct row_parcel *parcel,
                      struct payload *payload)
{
    struct errand *errand = parcel->errand;
    size_t floats = floats_of(parcel, parcel->count);
    Pb__RowPush push = PB__ROW_PUSH__INIT;
    push.table = errand->set->table;
    push.count = parcel->count;
    push.step = parcel->step;
    push.n_tuning = TUNING_NUMBERS;
    push.tuning = errand->tuning.numbers;
    push.narrow = parcel->narrow;
    push.sets = errand->kind == ERRAND_SET;
    if (parcel->mapped) {
        push.hashes_at = place_in(&errand->out, hashes_of(parcel));
        push.rows_at = place_in(&errand->out, rows_of(parcel));
    } else {
        if (parcel->narrow)
            wires[WIRE_BF16].encode(payload->encoded, rows_of(parcel), floats);
        add_bytes(payload, hashes_of(parcel), parcel->count * sizeof(uint64_t));
        add_bytes(payload, parcel->narrow ? (void *)payload->encoded : rows_of(parcel),
                  wires[parcel->narrow].size_bytes(floats));
    }
    send_frame(link, &push.base, payload);
}

/* Frames without a payload leave together. */
static bool send_parcels(void *owner, const struct link *link, struct payload *payload)
{
    struct row_frames *frames = owner;
    struct row_queue *queue = &frames->errands->queues[link->number];
    payload->lender = queue;
    for (struct row_parcel *parcel;
         payload->gather.size == 0 && (parcel = STAILQ_FIRST(&queue->unsent));) {
        STAILQ_REMOVE_HEAD(&queue->unsent, link);
        enum errand_kind kind = parcel->errand->kind;
        parcel->mapped &= link->transport->shares; /* which may have changed since it was queued */
        (kind >= ERRAND_PUSH ? send_push : send_lookup)(link, parcel, payload);
        if (kind >= ERRAND_PUSH && payload->gather.size > 0)
            begin_span(frames, link, payload, SPAN_PUSH, parcel);
        if (kind != ERRAND_PUSH)
            STAILQ_INSERT_TAIL(&queue->unanswered, parcel, link);
        else if (payload->gather.size == 0)
            parcel_end(parcel); /* its errand outlasts the anchor, which comes behind it */
        else
            queue->leaving = parcel;
    }
    return payload->gather.size > 0;
}

static void end_push(void *owner UNUSED, const struct payload *payload)
{
    struct row_queue *queue = payload->lender;
    if (!queue->leaving)
        return;
    parcel_end(queue->leaving);
    queue->leaving = NULL;
}

/* ---- In */

static size_t bit_bytes(const struct row_parcel *parcel)
{
    return parcel->since ? round_up(parcel->count, 64) / 8 : 0;
}

static int expect_rows(void *owner, const struct link *link, const void *header,
                       struct payload *payload, struct error *error)
{
    struct row_frames *frames = owner;
    const Pb__Rows *rows = header;
    const struct row_parcel *parcel =
        STAILQ_FIRST(&frames->errands->queues[link->number].unanswered);
    uint32_t asked = !parcel || parcel->errand->kind == ERRAND_SET ? 0 : parcel->count;
    if (!parcel || rows->count > asked || (!parcel->since && rows->count < asked))
        return error_set(error, "it sent rows that were not asked for");
    if (parcel->mapped || asked == 0)
        return 0;
    size_t size =
        bit_bytes(parcel) + wires[parcel->narrow].size_bytes(floats_of(parcel, rows->count));
    uint8_t **scratch = &frames->scratch[link->number];
    bool lands = !parcel->since && !parcel->narrow;
    if (!lands && !*scratch && !(*scratch = malloc(MAX_CHUNK_BYTES)))
        return error_set(error, "out of memory");
    add_bytes(payload, lands ? (void *)rows_of(parcel) : *scratch, size);
    begin_span(frames, link, payload, SPAN_PULL, parcel);
    return 0;
}

static void unpack(const struct row_parcel *parcel, const uint8_t *scratch, uint32_t count)
{
    const struct wire *wire = &wires[parcel->narrow];
    size_t width = floats_of(parcel, 1),
           row_bytes = width * (parcel->narrow ? sizeof(uint16_t) : sizeof(float));
    if (!parcel->since) {
        wire->decode(rows_of(parcel), scratch, count * width);
        return;
    }
    const uint8_t *next = scratch + bit_bytes(parcel), *end = next + count * row_bytes;
    for (uint32_t i = 0; i < parcel->count && next < end; i++) {
        if (scratch[i / 8] >> i % 8 & 1) {
            wire->decode(rows_of(parcel) + i * width, next, width);
            next += row_bytes;
        }
    }
}

static void receive_rows(void *owner, const struct link *link, const void *header,
                         struct payload *payload UNUSED)
{
    struct row_frames *frames = owner;
    const Pb__Rows *rows = header;
    struct row_parcels *unanswered = &frames->errands->queues[link->number].unanswered;
    struct row_parcel *parcel = STAILQ_FIRST(unanswered);
    STAILQ_REMOVE_HEAD(unanswered, link);
    if (parcel->since || parcel->narrow)
        unpack(parcel, frames->scratch[link->number], rows->count);
    parcel_answered(parcel, rows, &link->control->remote);
}

static void rewind_frames(void *owner, const struct link *link)
{
    if (!errands_rewind(((struct row_frames *)owner)->errands, link->number))
        channel_break(link->channel, "out of memory");
}

static bool open_frames(void *owner)
{
    struct row_frames *frames = owner;
    frames->scratch = (uint8_t **)calloc(frames->errands->links->count, sizeof *frames->scratch);
    return frames->scratch && errands_open(frames->errands);
}

static void close_frames(void *owner)
{
    struct row_frames *frames = owner;
    for (uint32_t i = 0; frames->scratch && i < frames->errands->links->count; i++)
        free(frames->scratch[i]);
    free((void *)frames->scratch);
    frames->scratch = NULL;
    errands_close(frames->errands);
}

const struct link_traffic row_frames_traffic = {
    .answer = MESSAGE_ROWS,
    .open = open_frames,
    .close = close_frames,
    .rewind = rewind_frames,
    .send = send_parcels,
    .sent = end_push,
    .expect = expect_rows,
    .receive = receive_rows,
};
