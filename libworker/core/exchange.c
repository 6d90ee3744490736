#include "libworker/core/exchange.h"

#include "proto/pages.h"

#define SLOW_FRAME_BYTES (16 * KIB) /* which is as much as TLS delivers at once */

static struct work_header *header_of(struct exchange *exchange)
{
    return &exchange->headers[exchange->serial % 2];
}

/* ---- For the training loop */

void exchange_load(struct exchange *exchange)
{
    exchange->exact = exchange->config->observer;
    chunks_pull_old(exchange->chunks, header_of(exchange)->step, true, true);
}

/* What int8 shows of a value starts anew with each generation. */
void exchange_keep(struct exchange *exchange, uint64_t step)
{
    const Pb__Job *spec = exchange->config->spec;
    if (spec->async || value_wire(spec) == WIRE_INT8) {
        exchange_load(exchange);
        return;
    }
    exchange->exact = false;
    *header_of(exchange) = (struct work_header){step, step, exchange->member->entry.position, 0};
    chunks_keep(exchange->chunks, step);
}

uint64_t exchange_next_step(struct exchange *exchange)
{
    return header_of(exchange)->step;
}

void exchange_refresh(struct exchange *exchange)
{
    chunks_pull_old(exchange->chunks, header_of(exchange)->step, true, false);
}

void exchange_fetch_last(struct exchange *exchange)
{
    const Pb__Job *spec = exchange->config->spec;
    struct point last = exchange->requests->last;
    exchange->exact = true;
    *header_of(exchange) = (struct work_header){last.step, last.step, last.position, 0};
    chunks_pull_old(exchange->chunks, last.step, spec->async || !wires[spec->wire].exact, false);
}

void exchange_begin_step(struct exchange *exchange)
{
    const Pb__Token *token = &exchange->requests->token;
    struct work_header *header = header_of(exchange);
    bool skips = !exchange->config->spec->async && token->step != header->step;
    *header = (struct work_header){token->step, token->step, token->position, token->samples};
    if (token->held || skips)
        chunks_pull_old(exchange->chunks, token->step, token->held, false);
}

void exchange_set_samples(struct exchange *exchange, uint64_t samples)
{
    header_of(exchange)->samples = samples;
}

static void use_token(struct exchange *exchange)
{
    struct work_header *header = header_of(exchange);
    header->horizon = exchange->requests->token.step + 1;
    header->position = exchange->requests->token.end_position;
    requests_use_token(exchange->requests);
    membership_note_reach(exchange->member, header->horizon, header->position);
}

void exchange_push(struct exchange *exchange, uint32_t variable)
{
    const struct client_config *config = exchange->config;
    exchange->pushes[variable] =
        (struct sent_push){exchange->serial, exchange->requests->token.step,
                           config->tunings[config->spec->variables[variable]->group]};
    use_token(exchange);
    chunks_enqueue(exchange->chunks, variable, CHUNK_EVEN_PUSHES + exchange->serial % 2);
}

void exchange_end_step(struct exchange *exchange, bool pushed_all)
{
    const Pb__Job *spec = exchange->config->spec;
    if (exchange->member->phase != PHASE_RUNNING) {
        exchange->serial++;
        return;
    }
    use_token(exchange);
    struct work_header ended = *header_of(exchange);
    ended.step = ended.horizon;
    exchange->serial++;
    *header_of(exchange) = ended;
    for (uint32_t i = 0; !pushed_all && i < spec->n_variables; i++) {
        if (spec->variables[i]->kind != VARIABLE_FROZEN &&
            exchange->pushes[i].serial + 1 != exchange->serial)
            chunks_enqueue(exchange->chunks, i, CHUNK_PULLS);
    }
}

void exchange_note_late(struct exchange *exchange, uint64_t step)
{
    exchange->late_steps += exchange->late_step != step + 1;
    exchange->late_step = step + 1;
}

/* ---- On a link */

static struct parcel parcel_of(float *arena, const struct chunk *chunk, uint32_t wire)
{
    return (struct parcel){arena + chunk->offset, chunk->count,
                           .wire = chunk_wire(chunk, &wires[wire])};
}

static void begin_span(const struct exchange *exchange, const struct link *link, struct span *span,
                       enum span_kind kind, uint64_t step, const uint32_t *indexes, size_t count)
{
    if (!exchange->config->tracer || count == 0)
        return;
    span_begin(exchange->config->tracer, span, kind,
               step < MAX_COUNTER ? step : exchange->requests->token.step, /* frozen, or async */
               NO_VARIABLE);
    span->lane = (uint16_t)link->lane;
    for (size_t i = 0; i < count; i++)
        span_add_chunk(span, chunks_at(exchange->chunks, link, indexes[i]));
}

/* A shard answers only whole frames, so the values trail the gradients by one. On a slow link that
 * is kept to a millisecond, or a chunk. */
static size_t wanted_frame_bytes(const struct link *link)
{
    return link->channel->bytes_per_ms ? max_u64(link->channel->bytes_per_ms, SLOW_FRAME_BYTES)
                                       : SIZE_MAX;
}

static void take_pushes(struct exchange *exchange, const struct link *link, enum chunk_queue queue,
                        Pb__Work *work, struct payload *payload)
{
    const struct client_config *config = exchange->config;
    size_t room = max_u64(config->layout->frame_bytes, link->transport->frame_bytes);
    for (uint32_t index; work->n_pushes + work->n_pulls < MAX_FRAME_CHUNKS &&
                         (index = chunks_peek(exchange->chunks, link, queue)) != NO_CHUNK;) {
        const struct chunk *chunk = chunks_at(exchange->chunks, link, index);
        struct parcel gradient = parcel_of(config->gradients, chunk, config->spec->wire);
        size_t size = gradient.wire->size_bytes(gradient.count);
        if (size > room ||
            (work->n_pushes > 0 && payload->gather.size + size > wanted_frame_bytes(link)))
            break;
        room -= size;
        if (gradient.wire == &wires[WIRE_INT8])
            gradient.residual = exchange->residuals + chunk->offset;
        work->pushes[work->n_pushes++] = chunks_take(exchange->chunks, link, queue);
        work_add_tuning(work, &exchange->pushes[chunk->variable].tuning);
        link->transport->pack(payload, gradient);
    }
}

static bool send_readings(struct chunks *chunks, const struct link *link)
{
    uint32_t pulls[MAX_FRAME_CHUNKS];
    Pb__Work work = PB__WORK__INIT;
    work.pulls = pulls;
    for (uint32_t index; work.n_pulls < MAX_FRAME_CHUNKS &&
                         (index = chunks_peek(chunks, link, CHUNK_READINGS)) != NO_CHUNK;) {
        uint64_t wanted = chunks_state(chunks, link, index)->wanted;
        if (work.n_pulls > 0 && wanted != work.step)
            break;
        work.step = wanted;
        pulls[work.n_pulls++] = chunks_take(chunks, link, CHUNK_READINGS);
    }
    if (work.n_pulls > 0)
        channel_send(link->channel, &work.base);
    return work.n_pulls > 0;
}

/* A frame of a later step abstains from the earlier, so that one's gradients all go first. */
static bool send_work(void *owner, const struct link *link, struct payload *payload)
{
    struct exchange *exchange = owner;
    struct chunks *chunks = exchange->chunks;
    if (link->twin)
        return send_readings(chunks, link);
    bool older =
        chunks_peek(chunks, link, CHUNK_EVEN_PUSHES + (exchange->serial + 1) % 2) != NO_CHUNK;
    size_t parity = (exchange->serial + older) % 2;
    uint32_t pushes[MAX_FRAME_CHUNKS], pulls[MAX_FRAME_CHUNKS];
    uint32_t tuned[MAX_FRAME_CHUNKS];
    union tuning tunings[MAX_FRAME_CHUNKS];
    Pb__Work work = PB__WORK__INIT;
    work.pushes = pushes;
    work.tuned = tuned;
    work.tunings = (double *)tunings;
    work.pulls = pulls;
    while (!older && work.n_pulls < MAX_FRAME_CHUNKS &&
           (pulls[work.n_pulls] = chunks_take(chunks, link, CHUNK_PULLS)) != NO_CHUNK)
        work.n_pulls++;
    take_pushes(exchange, link, CHUNK_EVEN_PUSHES + parity, &work, payload);
    if (work.n_pushes + work.n_pulls == 0)
        return false;
    const struct work_header *header = &exchange->headers[parity];
    work.step = header->step;
    work.horizon = header->horizon;
    work.position = header->position;
    work.samples = header->samples;
    work.roster = link->control->set->shards.roster_version;
    work.barrier = link->control->set->shards.barrier_serial;
    work.own_ns = exchange->causes->own_ns;
    work.exact = exchange->exact;
    work.again = exchange->serial - older <= chunks->by_link[link->number].rewound_serial;
    work.quiet = work.n_pushes > 0 && link->reader && link->reader->linked;
    for (size_t i = 0; work.quiet && i < work.n_pushes; i++)
        chunks_read_copy(chunks, link, pushes[i], work.step + 1);
    begin_span(exchange, link, &payload->span, SPAN_PUSH, work.step, pushes, work.n_pushes);
    channel_send_gather(link->channel, &work.base, &payload->gather);
    return true;
}

static struct parcel value_of(const struct exchange *exchange, const struct link *link,
                              const Pb__Values *values, size_t i)
{
    enum value_form form = values->n_forms > 0 ? values->forms[i] : VALUE_WHOLE;
    enum wire_kind wire = value_wire(exchange->config->spec);
    bool exact = values->exact || (wire == WIRE_INT8 && form != VALUE_CHANGE);
    struct parcel value =
        parcel_of(exchange->config->values, chunks_at(exchange->chunks, link, values->chunks[i]),
                  exact ? WIRE_FP32 : wire);
    value.count = form == VALUE_SAME ? 0 : value.count;
    return value;
}

static int expect_values(void *owner, const struct link *link, const void *header,
                         struct payload *payload, struct error *error)
{
    struct exchange *exchange = owner;
    const Pb__Values *values = header;
    if ((values->horizon | values->position) >= MAX_COUNTER)
        return error_set(error, "it sent values of a step that does not exist");
    if (values->n_versions != values->n_chunks || values->n_chunks > MAX_FRAME_CHUNKS ||
        (values->n_forms > 0 && values->n_forms != values->n_chunks) ||
        (values->n_late > 0 && !chunks_state(exchange->chunks, link, values->late[0])))
        return error_set(error, "it sent a chunk that does not exist");
    for (size_t i = 0; i < values->n_chunks; i++) {
        const struct chunk_state *state = chunks_state(exchange->chunks, link, values->chunks[i]);
        if (!state || !state->granted || (i > 0 && values->chunks[i] <= values->chunks[i - 1]))
            return error_set(error, "it sent a value that was not asked for");
        link->transport->expect(payload, value_of(exchange, link, values, i));
        if (payload->gather.size > exchange->config->layout->frame_bytes)
            return error_set(error, "it sent more values than a frame holds");
    }
    /* From now on the arena may hold these values, even if the rest of the frame never comes. */
    membership_note_reach(exchange->member, values->horizon, values->position);
    bool versioned = values->n_versions > 0 && !exchange->config->spec->async;
    begin_span(exchange, link, &payload->span, SPAN_PULL,
               versioned ? values->versions[0] : UINT64_MAX, values->chunks, values->n_chunks);
    return 0;
}

static void receive_values(void *owner, const struct link *link, const void *header,
                           struct payload *payload)
{
    struct exchange *exchange = owner;
    const Pb__Values *values = header;
    causes_note_link(exchange->causes, link->number, link->control->remote.index, values->delays);
    if (values->n_late > 0) {
        uint32_t variable = chunks_at(exchange->chunks, link, values->late[0])->variable;
        exchange_note_late(exchange, exchange->pushes[variable].step);
    }
    for (size_t i = 0; i < values->n_chunks; i++) {
        link->transport->unpack(payload, value_of(exchange, link, values, i));
        chunks_arrive(exchange->chunks, link, values->chunks[i], values->versions[i],
                      header_of(exchange)->step);
    }
}

static void rewind_exchange(void *owner, const struct link *link)
{
    struct exchange *exchange = owner;
    chunks_rewind(exchange->chunks, link, exchange->serial);
}

static bool open_exchange(void *owner)
{
    struct exchange *exchange = owner;
    exchange->headers[0] = exchange->headers[1] = (struct work_header){0};
    const struct client_config *config = exchange->config;
    if (config->spec->wire == WIRE_INT8 && config->layout->chunk_count > 0 &&
        !(exchange->residuals = pages_alloc(config->layout->row_room_at)))
        return false;
    return chunks_open(exchange->chunks) &&
           causes_open(exchange->causes, exchange->chunks->links->count);
}

static void close_exchange(void *owner)
{
    struct exchange *exchange = owner;
    pages_free(exchange->residuals, exchange->config->layout->row_room_at);
    exchange->residuals = NULL;
    causes_close(exchange->causes);
    chunks_close(exchange->chunks);
}

const struct link_traffic exchange_traffic = {
    .answer = MESSAGE_VALUES,
    .open = open_exchange,
    .close = close_exchange,
    .rewind = rewind_exchange,
    .send = send_work,
    .expect = expect_values,
    .receive = receive_values,
};
