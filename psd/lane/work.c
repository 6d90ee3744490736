#include "psd/lane/work.h"

#include <inttypes.h>

/* ---- Work in */

static int check_work(const struct work_stream *stream, const struct frame *frame,
                      struct error *error)
{
    const struct holdings *holdings = stream->slots->holdings;
    const Pb__Work *work = frame->header;
    if (frame->type != MESSAGE_WORK)
        return frame_unexpected(frame, error);
    if (work->n_pushes + work->n_pulls > MAX_FRAME_CHUNKS ||
        (work->step | work->horizon | work->position) >= MAX_COUNTER ||
        work->step + (work->n_pushes > 0) > work->horizon ||
        (work->n_pushes > 0 && (work->samples == 0 || work->samples > MAX_SAMPLES)))
        return error_set(error, "it sent a Work frame that contradicts itself");
    for (size_t i = 0; i < work->n_pulls; i++) {
        if (work->pulls[i] >= holdings->count)
            return error_set(error, "it pulled a chunk that does not exist");
    }
    if (work_check_tunings(work, error) < 0)
        return -1;
    size_t size = 0;
    for (size_t i = 0; i < work->n_pushes; i++) {
        if (work->pushes[i] >= holdings->count || !stream->slots->at[work->pushes[i]].rule)
            return error_set(error, "it pushed a chunk that is frozen or does not exist");
        const struct holding *holding = &holdings->at[work->pushes[i]];
        struct updater updater = holding->chunk->updater;
        if (optimizer_arrays(updater.kind, work_tuning(work, i)) > updater.arrays)
            return error_set(error, "it sent a momentum for a chunk that has no buffer");
        size += port_payload_bytes(&stream->peer->port, holding);
    }
    if (size != frame->payload_size || size > holdings->live->layout.frame_bytes)
        return error_set(error, "it sent %zu bytes for chunks of %zu", frame->payload_size, size);
    return 0;
}

void *work_route(struct work_stream *stream, const struct frame *frame, struct error *error)
{
    return check_work(stream, frame, error) < 0 ? NULL : stream->peer->port.inbox.block;
}

static int check_push(const struct work_stream *stream, uint32_t index, uint64_t step,
                      struct error *error)
{
    const struct peer *peer = stream->peer;
    bool sync = !stream->slots->holdings->spec->async;
    if (sync && peer->first_step == NEVER)
        return error_set(error, "it is not on the newest roster");
    if ((peer->flags[index] & PEER_GRANTED) ||
        (sync && (step > stream->slots->at[index].version || step < peer->first_step)))
        return error_set(error, "it pushed for step %" PRIu64 " without that step's value or token",
                         step);
    return 0;
}

/* Or can no longer count. */
static bool has_arrived(const struct work_stream *stream, uint32_t index, uint64_t step)
{
    return (stream->peer->flags[index] & PEER_ANSWERED) || step < stream->peer->floor ||
           slot_is_past(stream->slots, index, step);
}

static int take_pushes(struct work_stream *stream, const struct frame *frame, struct error *error)
{
    struct slots *slots = stream->slots;
    struct peer *peer = stream->peer;
    const Pb__Work *work = frame->header;
    size_t offset = 0, size = 0;
    for (uint32_t i = 0; i < work->n_pushes; i++, offset += size) {
        uint32_t index = work->pushes[i];
        const struct holding *holding = &slots->holdings->at[index];
        size = port_payload_bytes(&peer->port, holding);
        if (i < stream->taken)
            continue;
        if (work->again && has_arrived(stream, index, work->step)) {
            if (!work->quiet)
                slot_pull(slots, index, peer);
            stream->taken++;
            continue;
        }
        if (check_push(stream, index, work->step, error) < 0)
            return -1;
        if (slot_puts_off(slots, index, peer, work->step))
            return FRAME_LATER;
        struct gradient gradient = peer->port.transport->gradient(&peer->port, holding, offset);
        gradient.worker = peer->id;
        gradient.quiet = work->quiet;
        gradient.term.weight = (float)work->samples;
        gradient.tuning = work_tuning(work, i);
        meter_note_push(&peer->meter, holding, size ? size : holding_bytes(holding),
                        slot_is_past(slots, index, work->step));
        slot_push(slots, index, peer, work->step, &gradient);
        stream->taken++;
    }
    return 0;
}

static int take_work(struct work_stream *stream, const struct frame *frame, struct error *error)
{
    struct slots *slots = stream->slots;
    struct peer *peer = stream->peer;
    const Pb__Work *work = frame->header;
    if (work->roster > slots->peers->roster_version || work->barrier > slots->keeper->serial)
        return FRAME_LATER; /* the news is on its way, over the control connection */
    if (work->step < peer->floor && !work->again)
        return error_set(error, "it went back from step %" PRIu64, peer->floor);
    slots_advance(slots, work->horizon, work->position, peer_note_work(peer, work));
    int result = take_pushes(stream, frame, error);
    if (result != 0)
        return result;
    inbox_end_frame(&peer->port.inbox);
    stream->taken = 0;
    for (size_t i = 0; i < work->n_pulls; i++)
        slot_pull(slots, work->pulls[i], peer);
    return 0;
}

int work_receive(struct work_stream *stream, const struct frame *frame, struct error *error)
{
    const struct meter *meter = &stream->peer->meter;
    if (frame->payload_size == 0 && check_work(stream, frame, error) < 0)
        return -1;
    if (!meter->pace->ledger.ring)
        return take_work(stream, frame, error);
    uint64_t begin_ns = meter->pace->ledger.now_ns(), updates = stream->slots->updates;
    int result = take_work(stream, frame, error);
    if (result == 0)
        meter_trace_work(meter, frame->header, begin_ns, stream->slots->updates > updates);
    return result;
}

/* ---- Values out */

bool work_send_values(struct work_stream *stream)
{
    struct peer *peer = stream->peer;
    uint32_t chunks[MAX_FRAME_CHUNKS], late[MAX_FRAME_CHUNKS], forms[MAX_FRAME_CHUNKS];
    uint64_t versions[MAX_FRAME_CHUNKS];
    Pb__Values values = PB__VALUES__INIT;
    values.chunks = chunks;
    values.versions = versions;
    values.late = late;
    values.forms = forms;
    while (peer_add_value(peer, &values))
        versions[values.n_versions++] = stream->slots->at[chunks[values.n_chunks - 1]].version;
    if (values.n_chunks == 0)
        return false;
    for (size_t i = 0; i < values.n_chunks; i++)
        values.n_forms = forms[i] == VALUE_WHOLE ? values.n_forms : values.n_chunks;
    values.exact = peer->exact;
    values.horizon = stream->slots->reach.step;
    values.position = stream->slots->reach.position;
    Pb__Delays delays;
    values.delays = meter_delays(&peer->meter, &delays);
    channel_send_gather(peer->port.channel, &values.base, &peer->port.gather);
    return true;
}
