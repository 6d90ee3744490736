#include "psd/lane/rows.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HELD_BYTES (16 * GIB) /* of one worker's lookups, and of its gradients of one step */

/* Of rows that go to an arena before their answers leave, so that the worker can start on them. */
#define BYTES_AT_ONCE (512 * KIB)

struct row_request {
    struct row_request *next;
    Pb__Lookup asked;
    bool sets;   /* it is done, and only to be answered in its turn */
    void *block; /* of the hashes, unless they lie in the arena */
};

static const struct holdings *holdings_of(const struct row_stream *stream)
{
    return stream->slots->holdings;
}

static size_t width_of(const struct row_stream *stream, uint32_t table)
{
    return holdings_of(stream)->spec->tables[table]->width;
}

/* `at` is as in Lookup. */
static void *in_room(const struct row_stream *stream, bool of_gradients, uint64_t at)
{
    const struct layout *layout = &holdings_of(stream)->live->layout;
    return stream->peer->port.channel->shared + of_gradients * layout->arena_bytes +
           layout->row_room_at + at - 1;
}

static bool fits_room(const struct row_stream *stream, uint64_t at, size_t bytes, size_t alignment)
{
    uint64_t room_bytes = holdings_of(stream)->live->layout.row_room_bytes;
    return stream->peer->port.transport->mapped && at % alignment == 1 && at - 1 <= room_bytes &&
           bytes <= room_bytes - (at - 1);
}

/* ---- In */

static int check_rows(const struct row_stream *stream, uint32_t table, uint32_t count,
                      uint64_t step, struct error *error)
{
    const struct holdings *holdings = holdings_of(stream);
    if (table >= holdings->spec->n_tables || holdings->anchor == NO_ANCHOR ||
        count * (sizeof(uint64_t) + width_of(stream, table) * sizeof(float)) > MAX_CHUNK_BYTES)
        return error_set(error, "it named rows that cannot be here");
    if (step > MAX_TABLE_STEPS)
        return error_set(error, "a job with tables has at most %" PRIu64 " steps",
                         (uint64_t)MAX_TABLE_STEPS);
    if (stream->queued_bytes > MAX_HELD_BYTES || stream->peer->stage.bytes > MAX_HELD_BYTES)
        return error_set(error, "it sent over 16 GiB of keys or gradients in one step");
    return 0;
}

static int check_lookup(const struct row_stream *stream, const struct frame *frame,
                        struct error *error)
{
    const Pb__Lookup *lookup = frame->header;
    if (check_rows(stream, lookup->table, lookup->count, lookup->step, error) < 0)
        return -1;
    size_t hash_bytes = lookup->count * sizeof(uint64_t);
    size_t row_bytes = lookup->count * width_of(stream, lookup->table) * sizeof(float);
    bool fits = lookup->hashes_at
                    ? fits_room(stream, lookup->hashes_at, hash_bytes, sizeof(uint64_t)) &&
                          fits_room(stream, lookup->rows_at, row_bytes, sizeof(float)) &&
                          !lookup->since && !lookup->narrow && frame->payload_size == 0
                    : frame->payload_size == hash_bytes;
    return fits ? 0 : error_set(error, "it sent a Lookup that contradicts itself");
}

static int check_push(const struct row_stream *stream, const struct frame *frame,
                      struct error *error)
{
    const Pb__RowPush *push = frame->header;
    if (check_rows(stream, push->table, push->count, push->step, error) < 0)
        return -1;
    size_t hash_bytes = push->count * sizeof(uint64_t);
    size_t row_bytes = wires[push->narrow].size_bytes(push->count * width_of(stream, push->table));
    bool fits = push->hashes_at
                    ? fits_room(stream, push->hashes_at, hash_bytes, sizeof(uint64_t)) &&
                          fits_room(stream, push->rows_at, row_bytes, sizeof(float)) &&
                          !push->narrow && frame->payload_size == 0
                    : frame->payload_size == hash_bytes + row_bytes;
    if (!fits || push->n_tuning != TUNING_NUMBERS)
        return error_set(error, "it sent a RowPush that contradicts itself");
    return tuning_check((const union tuning *)push->tuning, error);
}

static int check(const struct row_stream *stream, const struct frame *frame, struct error *error)
{
    return (frame->type == MESSAGE_LOOKUP ? check_lookup : check_push)(stream, frame, error);
}

void *rows_route(struct row_stream *stream, const struct frame *frame, struct error *error)
{
    if (check(stream, frame, error) < 0)
        return NULL;
    stream->arriving = malloc(frame->payload_size);
    if (!stream->arriving)
        error_format(error, "out of memory");
    return stream->arriving;
}

static size_t held_bytes(const struct row_request *request)
{
    return sizeof *request + request->asked.count * sizeof(uint64_t);
}

static int enqueue(struct row_stream *stream, const Pb__Lookup *asked, bool sets,
                   struct error *error)
{
    struct row_request *request = malloc(sizeof *request);
    if (!request)
        return error_set(error, "out of memory");
    *request = (struct row_request){NULL, *asked, sets, stream->arriving};
    stream->arriving = NULL;
    *(stream->first ? &stream->last->next : &stream->first) = request;
    stream->last = request;
    stream->queued_bytes += held_bytes(request);
    channel_wake(stream->peer->port.channel);
    return 0;
}

static bool widen(struct row_stream *stream, size_t count, size_t floats)
{
    size_t hash_bytes = count * sizeof(uint64_t);
    uint8_t *block = malloc(hash_bytes + floats * sizeof(float));
    if (!block)
        return false;
    memcpy(block, stream->arriving, hash_bytes);
    wires[WIRE_BF16].decode((float *)(block + hash_bytes), (uint8_t *)stream->arriving + hash_bytes,
                            floats);
    free(stream->arriving);
    stream->arriving = block;
    return true;
}

static void tell_replicas(const struct row_stream *stream, Pb__CopyRows__Kind kind, uint32_t table,
                          uint64_t step, struct row_term term)
{
    Pb__CopyRows news = PB__COPY_ROWS__INIT;
    news.kind = kind;
    news.table = table;
    news.now = step;
    feeder_note_rows(stream->slots->feeder, &news, &term);
}

static int take_push(struct row_stream *stream, const Pb__RowPush *push, struct error *error)
{
    struct peer *peer = stream->peer;
    size_t floats = push->count * width_of(stream, push->table);
    if (push->narrow && push->count > 0 && !widen(stream, push->count, floats))
        return error_set(error, "out of memory");
    struct row_term term = {.hashes = stream->arriving, .count = push->count};
    if (push->hashes_at) {
        term.hashes = in_room(stream, true, push->hashes_at);
        term.gradients = in_room(stream, true, push->rows_at);
    } else if (term.count > 0) {
        term.gradients = (const float *)(term.hashes + term.count);
    }
    peer->meter.account.counts.gradient_bytes += wires[push->narrow].size_bytes(floats);
    if (push->sets) {
        if (!slot_is_past(stream->slots, holdings_of(stream)->anchor, 0)) {
            shelf_set(stream->slots->rows->shelf, push->table, term.hashes, term.gradients,
                      push->count);
            tell_replicas(stream, PB__COPY_ROWS__KIND__VALUES, push->table, 0, term);
        }
        return enqueue(stream, &(Pb__Lookup)PB__LOOKUP__INIT, true, error);
    }
    struct staged_rows *parcel = malloc(sizeof *parcel);
    if (!parcel)
        return error_set(error, "out of memory");
    *parcel = (struct staged_rows){
        .worker = peer->id, .table = push->table, .term = term, .block = stream->arriving};
    memcpy(parcel->tuning.numbers, push->tuning, sizeof parcel->tuning);
    stream->arriving = NULL;
    row_stage_add(&peer->stage, parcel, push->step, sizeof *parcel + floats * sizeof(float));
    return 0;
}

int rows_receive(struct row_stream *stream, const struct frame *frame, struct error *error)
{
    if (frame->payload_size == 0 && check(stream, frame, error) < 0)
        return -1;
    return frame->type == MESSAGE_LOOKUP ? enqueue(stream, frame->header, false, error)
                                         : take_push(stream, frame->header, error);
}

/* ---- Out */

/* Leaves the answer's payload in the port's gather, and returns how many rows it has. */
static uint32_t look_up(struct row_stream *stream, const struct row_request *request, uint64_t step)
{
    const Pb__Lookup *asked = &request->asked;
    struct peer *peer = stream->peer;
    size_t bit_bytes = asked->since ? round_up(asked->count, 64) / 8 : 0;
    float *floats = (float *)(stream->answer + bit_bytes);
    bool created = false;
    struct row_lookup lookup = {
        .table = asked->table,
        .step = step,
        .hashes = asked->hashes_at ? in_room(stream, true, asked->hashes_at) : request->block,
        .count = asked->count,
        .creates = asked->creates,
        .rows = asked->hashes_at ? in_room(stream, false, asked->rows_at) : floats,
        .changed = asked->since ? memset(stream->answer, 0, bit_bytes) : NULL,
        .since = asked->since - 1,
        .created = &created,
    };
    const struct ledger *ledger = &peer->peers->pace->ledger;
    uint64_t begin_ns = ledger->ring ? ledger->now_ns() : 0;
    uint32_t count = shelf_read(stream->slots->rows->shelf, &lookup);
    if (created)
        tell_replicas(stream, PB__COPY_ROWS__KIND__LOOKUP, asked->table, step,
                      (struct row_term){lookup.hashes, .count = lookup.count});
    size_t elements = count * width_of(stream, asked->table),
           bytes = wires[asked->narrow].size_bytes(elements);
    peer->meter.account.counts.value_bytes += bytes;
    if (ledger->ring)
        trace_ring_add(
            ledger->ring,
            (struct span){begin_ns, ledger->now_ns(), step, peer->id,
                          (uint32_t)holdings_of(stream)->spec->n_variables + asked->table,
                          (uint32_t)(elements * sizeof(float)), ledger->lane, .kind = SPAN_LOOKUP});
    if (asked->hashes_at)
        return count;
    if (asked->narrow) {
        wires[WIRE_BF16].encode(stream->answer + MAX_CHUNK_BYTES, floats, elements);
        floats = (float *)(stream->answer + MAX_CHUNK_BYTES);
    }
    if (bit_bytes)
        gather_add(&peer->port.gather, stream->answer, bit_bytes);
    if (bytes)
        gather_add(&peer->port.gather, floats, bytes);
    return count;
}

static void answer(struct row_stream *stream, const struct row_request *request, uint64_t step)
{
    struct port *port = &stream->peer->port;
    Pb__Rows rows = PB__ROWS__INIT;
    rows.step = step;
    rows.count = request->sets ? 0 : look_up(stream, request, step);
    if (request->sets || request->asked.creates) {
        uint64_t refusals = shelf_refusals(stream->slots->rows->shelf);
        rows.refused = refusals - stream->told_refusals;
        stream->told_refusals = refusals;
    }
    if (port->gather.size > 0)
        channel_send_gather(port->channel, &rows.base, &port->gather);
    else
        channel_send(port->channel, &rows.base);
}

static void dequeue(struct row_stream *stream)
{
    struct row_request *request = stream->first;
    stream->first = request->next;
    stream->queued_bytes -= held_bytes(request);
    free(request->block);
    free(request);
}

bool rows_send(struct row_stream *stream)
{
    const struct slots *slots = stream->slots;
    struct port *port = &stream->peer->port;
    for (size_t bytes = 0; stream->first && port->gather.size == 0 && bytes < BYTES_AT_ONCE;) {
        const Pb__Lookup *asked = &stream->first->asked;
        bool async = slots->holdings->spec->async;
        uint64_t step = async ? slots->reach.step : slots->at[slots->holdings->anchor].version;
        if (!async && (step < asked->step || slot_is_held(slots, slots->holdings->anchor)))
            break;
        if (!stream->answer && !(stream->answer = malloc(MAX_CHUNK_BYTES * 3 / 2))) {
            channel_break(port->channel, "out of memory");
            break;
        }
        bytes += asked->count * width_of(stream, asked->table) * sizeof(float);
        answer(stream, stream->first, step);
        dequeue(stream);
    }
    return port->gather.size > 0;
}

void rows_open(struct row_stream *stream)
{
    struct shelf *shelf = stream->slots->rows->shelf;
    stream->told_refusals = shelf ? shelf_refusals(shelf) : 0;
}

void rows_free(struct row_stream *stream)
{
    while (stream->first)
        dequeue(stream);
    free(stream->arriving);
    free(stream->answer);
}
