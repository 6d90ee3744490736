/* What a client tells its tracer, and fetches for it from the shards. Without one, none of this
 * takes the time or sends a byte. */
#include "libworker/core/client_state.h"

#define ASK_PERIOD_MS 100

/* A new connection begins with this many round trips in a row, while no tensor is in their way. */
#define FIRST_TRIPS 8

void spans_begin(struct client *client, struct span *span, enum span_kind kind, uint32_t variable)
{
    const struct tracer *tracer = client->config.tracer;
    if (!tracer)
        return;
    *span = (struct span){tracer->now_ns(), kind, client->token.step, .variable = variable};
    span->for_token = kind == SPAN_WAIT && client->member.asked && !client->member.has_last &&
                      client->caller == CALLER_BETWEEN;
}

void spans_begin_frame(struct link *link, struct span *span, enum span_kind kind, uint64_t step,
                       const uint32_t *indexes, size_t count)
{
    struct client *client = link->client;
    if (!client->config.tracer || count == 0)
        return;
    const struct chunk *chunks = client->layout->chunks;
    spans_begin(client, span, kind, chunks[link->chunks[indexes[0]]].variable);
    span->step = step < MAX_COUNTER ? step : span->step; /* a frozen value has none */
    span->shard = &link->control->remote;
    span->lane = link->lane;
    for (size_t i = 0; i < count; i++) {
        const struct chunk *chunk = &chunks[link->chunks[indexes[i]]];
        span->bytes += chunk->count * (uint32_t)sizeof(float);
        span->several |= chunk->variable != span->variable;
    }
}

void spans_end(struct client *client, struct span *span)
{
    if (span->begin_ns)
        client->config.tracer->span_ended(client->config.tracer, span);
    span->begin_ns = 0;
}

void spans_note_phase(struct client *client)
{
    struct tracer *tracer = client->config.tracer;
    if (!tracer)
        return;
    if (client->phase == PHASE_CONNECTING && !client->join_span.begin_ns)
        spans_begin(client, &client->join_span, SPAN_JOIN, NO_VARIABLE);
    if (client->phase == PHASE_LINKING)
        client->ask_slices_ms = 0; /* the shards' trace_rings start with the first request */
    if (client->phase == PHASE_RUNNING)
        tracer->joined(tracer, client->member.worker, client->plan.point);
    if (client->phase >= PHASE_RUNNING)
        spans_end(client, &client->join_span);
    if (client->phase == PHASE_CLOSED) {
        spans_end(client, &client->wait.span);
        spans_end(client, &client->step_span);
    }
}

static bool wants_slices(const struct client *client)
{
    return client->config.tracer && client->config.tracer->slices_came;
}

static void ask(struct control *control)
{
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    heartbeat.asked_ns = control->client->config.tracer->now_ns();
    channel_send(control->remote.channel, &heartbeat.base);
}

void spans_welcome(struct control *control)
{
    control->trips = 0;
    if (wants_slices(control->client))
        ask(control);
}

void spans_ask(struct client *client)
{
    for (uint32_t i = 0; wants_slices(client) && i < client->shards.count; i++)
        ask(&client->controls[i]);
}

uint64_t spans_poll(struct client *client)
{
    if (!wants_slices(client) || client->phase < PHASE_LINKING || client->phase > PHASE_RUNNING)
        return UINT64_MAX;
    if (client->now_ms >= client->ask_slices_ms) {
        client->ask_slices_ms = client->now_ms + ASK_PERIOD_MS;
        spans_ask(client);
    }
    return client->ask_slices_ms;
}

int spans_receive(struct control *control, const struct frame *frame, struct error *error)
{
    struct tracer *tracer = control->client->config.tracer;
    if (!wants_slices(control->client))
        return frame_unexpected(frame, error);
    tracer->slices_came(tracer, &control->remote, frame->header, frame->payload,
                        frame->payload_size);
    if (++control->trips < FIRST_TRIPS)
        ask(control);
    return 0;
}
