#include "libworker/core/pieces.h"

#include <stdlib.h>
#include <string.h>

#include "proto/int8.h"

#define LINE_BYTES 64
#define AHEAD_BYTES 512
#define SLOT_SHARE 64 /* a piece that is smaller than this part of a slot rides with its header */

static uint8_t *slot_of(const struct pieces *pieces, const struct piece *piece)
{
    return layout_slot(pieces->config->layout, pieces->config->gradients, piece->header.slot - 1);
}

/* The lowest, which is the likeliest to be in the cache. */
static void take_slot(struct pieces *pieces, const struct link *link, Pb__Contribution *header)
{
    const struct layout *layout = pieces->config->layout;
    uint32_t slot = (uint32_t)__builtin_ctzll(~pieces->busy_slots);
    if (link->transport->shares && (header->gives || header->takes) &&
        slot < layout->staging_slots && header->size >= layout->frame_bytes / SLOT_SHARE) {
        pieces->busy_slots |= (uint64_t)1 << slot;
        header->slot = slot + 1;
    }
}

/* Four streams at once keep more of the memory busy. On AMD's Zen 3, glibc's memcpy() makes a large
 * call an eighth slower, and one in pieces of 256 KiB twice as slow. */
static void copy(uint8_t *restrict to, const uint8_t *restrict from, size_t size)
{
    size_t quarter = size / 4 / LINE_BYTES * LINE_BYTES;
    for (size_t line = 0; line < quarter; line += LINE_BYTES) {
        size_t ahead = line + AHEAD_BYTES < quarter ? AHEAD_BYTES : 0;
        for (size_t at = line; at < 4 * quarter; at += quarter) {
            __builtin_prefetch(from + at + ahead);
            memcpy(to + at, from + at, LINE_BYTES);
        }
    }
    memcpy(to + 4 * quarter, from + 4 * quarter, size - 4 * quarter);
}

static void put(const struct piece *piece, void *to)
{
    if (piece->residual)
        int8_encode(to, (const float *)piece->in, piece->residual, piece->count);
    else if (piece->header.wire)
        wires[piece->header.wire].encode(to, (const float *)piece->in, piece->count);
    else
        copy(to, piece->in, piece->header.size);
}

static void begin_span(const struct pieces *pieces, const struct link *link,
                       const struct piece *piece, enum span_kind kind, struct span *span)
{
    const Pb__Call *call = piece->header.call;
    span_begin(pieces->config->tracer, span, kind, call->step ? call->step - 1 : call->number,
               NO_VARIABLE);
    span->lane = (uint16_t)link->lane;
    span->bytes = piece->count * (uint32_t)element_bytes(call->type);
}

/* Frames without a payload go several at once. */
static bool send_pieces(void *owner, const struct link *link, struct payload *payload)
{
    struct pieces *pieces = owner;
    bool sent = false;
    for (struct piece *piece;
         payload->gather.size == 0 && (piece = calls_take_piece(pieces->calls, link->number));
         sent = true) {
        Pb__Contribution *header = &piece->header;
        STAILQ_INSERT_TAIL(&pieces->sent[link->number], piece, link);
        header->ticket = ++pieces->last_ticket;
        header->roster = link->control->set->shards.roster_version;
        take_slot(pieces, link, header);
        if (header->gives && (header->slot || header->wire))
            put(piece, header->slot ? slot_of(pieces, piece) : payload->encoded);
        if (header->gives && !header->takes && piece->out && header->call->kind == CALL_ALL_GATHER)
            memmove(piece->out, piece->in, header->size);
        if (header->gives && !header->slot)
            gather_add(&payload->gather, header->wire ? payload->encoded : piece->in, header->size);
        span_end(pieces->config->tracer, &payload->span, &link->control->remote);
        if (header->gives)
            begin_span(pieces, link, piece, SPAN_PUSH, &payload->span);
        channel_send_gather(link->channel, &header->base, &payload->gather);
    }
    return sent;
}

static struct piece *find(const struct pieces *pieces, const struct link *link,
                          const Pb__Outcome *outcome)
{
    struct piece *piece = STAILQ_FIRST(&pieces->sent[link->number]);
    while (piece && piece->header.ticket != outcome->ticket)
        piece = STAILQ_NEXT(piece, link);
    return piece;
}

static int expect_outcome(void *owner, const struct link *link, const void *header,
                          struct payload *payload, struct error *error)
{
    const Pb__Outcome *outcome = header;
    const struct piece *piece = find(owner, link, outcome);
    if (!piece)
        return error_set(error, "it sent the outcome of no call");
    if (piece->header.takes)
        begin_span(owner, link, piece, SPAN_PULL, &payload->span);
    if (piece->header.takes && !piece->header.slot && !outcome->missing)
        gather_add(&payload->gather, piece->header.wire ? payload->encoded : piece->out,
                   piece->header.size);
    return 0;
}

static void receive_outcome(void *owner, const struct link *link, const void *header,
                            struct payload *payload)
{
    struct pieces *pieces = owner;
    const Pb__Outcome *outcome = header;
    struct piece *piece = find(pieces, link, outcome);
    const Pb__Contribution *given = &piece->header;
    const uint8_t *from = given->slot ? slot_of(pieces, piece) : payload->encoded;
    if (given->takes && !outcome->missing && given->wire)
        wires[given->wire].decode((float *)piece->out, from, piece->count);
    else if (given->takes && !outcome->missing && given->slot)
        copy(piece->out, from, given->size);
    if (given->slot)
        pieces->busy_slots &= ~((uint64_t)1 << (given->slot - 1));
    STAILQ_REMOVE(&pieces->sent[link->number], piece, piece, link);
    calls_end_piece(pieces->calls, piece, outcome->missing);
}

static bool open_pieces(void *owner)
{
    struct pieces *pieces = owner;
    uint32_t count = pieces->calls->links->count;
    pieces->sent = calloc(count + 1, sizeof *pieces->sent);
    for (uint32_t i = 0; pieces->sent && i < count; i++)
        STAILQ_INIT(&pieces->sent[i]);
    return pieces->sent && calls_open(pieces->calls);
}

static void close_pieces(void *owner)
{
    struct pieces *pieces = owner;
    for (uint32_t i = 0; pieces->sent && i < pieces->calls->links->count; i++) {
        for (struct piece *piece; (piece = STAILQ_FIRST(&pieces->sent[i]));) {
            STAILQ_REMOVE_HEAD(&pieces->sent[i], link);
            calls_drop_piece(pieces->calls, piece);
        }
    }
    free(pieces->sent);
    pieces->sent = NULL;
    pieces->busy_slots = 0;
    calls_close(pieces->calls);
}

const struct link_traffic pieces_traffic = {
    .answer = MESSAGE_OUTCOME,
    .open = open_pieces,
    .close = close_pieces,
    .send = send_pieces,
    .expect = expect_outcome,
    .receive = receive_outcome,
};
