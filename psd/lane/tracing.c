#include "psd/lane/lane_state.h"

static void keep(struct lane *lane, struct lane_slice slice)
{
    slice.lane = (uint16_t)lane->config.index;
    trace_ring_add(lane->trace_ring, slice);
}

void tracing_note_work(struct peer *peer, const Pb__Work *work, uint64_t begin_ns)
{
    struct lane *lane = peer->lane;
    struct lane_slice slice = {
        .begin_ns = begin_ns,
        .end_ns = lane->config.now_ns(),
        .step = work->step,
        .worker = peer->id,
        .variable = work->n_pushes ? lane->slots[work->pushes[0]].chunk->variable : UINT32_MAX,
        .kind = lane->updated ? LANE_SLICE_UPDATE : LANE_SLICE_ADD,
    };
    for (size_t i = 0; i < work->n_pushes; i++) {
        const struct chunk *chunk = lane->slots[work->pushes[i]].chunk;
        slice.bytes += chunk->count * (uint32_t)sizeof(float);
        slice.several |= chunk->variable != slice.variable;
    }
    if (work->n_pushes > 0 || lane->updated)
        keep(lane, slice);
}

void tracing_note_wait(struct peer *peer)
{
    struct lane *lane = peer->lane;
    if (lane->trace_ring)
        keep(lane,
             (struct lane_slice){lane->pace.first_ns, lane->pace.last_ns, lane->pace.next_step - 1,
                                 peer->id, UINT32_MAX, .kind = LANE_SLICE_WAIT});
}

void lane_trace(struct lane *lane, struct trace_ring *ring)
{
    lane->trace_ring = ring;
}
