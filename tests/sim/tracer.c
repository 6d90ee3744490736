/* A tracer for some of the trainers, so that every fault also meets the code behind a timeline. */
#include "tests/sim/sim.h"

static uint64_t now_ns(void)
{
    return world.now_us * 1000;
}

static void span_ended(struct tracer *tracer UNUSED, const struct span *span,
                       const struct remote *shard)
{
    bool frame = span->kind == SPAN_PUSH || span->kind == SPAN_PULL;
    require(span->begin_ns <= span->end_ns, "a span ends before it begins");
    require(span->variable == NO_VARIABLE
                ? !frame || spec_has_calls(&focus->spec)
                : span->variable < focus->spec.n_variables + focus->spec.n_tables,
            "a span names variable %u", span->variable);
    require(!frame || (shard->index < shard->count && span->bytes > 0),
            "a frame's span has no shard or no bytes");
}

static void joined(struct tracer *tracer UNUSED, uint32_t worker, struct point point)
{
    require(worker && point.job, "a trace has no worker or no job");
}

static void slices_came(struct tracer *tracer UNUSED, const struct remote *shard,
                        const Pb__Slices *answer, const uint8_t *payload, size_t size_bytes)
{
    require(answer->asked_ns <= answer->heard_ns && answer->answered_ns <= now_ns(),
            "Slices came before they were asked for");
    struct span slice;
    for (size_t at = 0; at + sizeof slice <= size_bytes; at += sizeof slice) {
        memcpy(&slice, payload + at, sizeof slice);
        require(slice.begin_ns <= slice.end_ns && slice.end_ns <= answer->answered_ns &&
                    slice.lane < shard->lanes && slice.worker,
                "shard %u tells of an impossible slice", shard->index);
    }
}

struct tracer sim_tracer = {now_ns, span_ended, joined, slices_came};
