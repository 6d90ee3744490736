/* Where a client reports what it does, for a timeline. The host supplies the time. */
#pragma once

#include "proto/shard_set.h"
#include "proto/span.h"

/* Called with the client's lock held. */
struct tracer {
    uint64_t (*now_ns)(void);
    void (*span_ended)(struct tracer *tracer, const struct span *span, const struct remote *shard);
    void (*joined)(struct tracer *tracer, uint32_t worker, struct point point);

    /* A shard's answer, just received, and its payload. NULL if the shards are not to be asked. */
    void (*slices_came)(struct tracer *tracer, const struct remote *shard, const Pb__Slices *answer,
                        const uint8_t *payload, size_t size_bytes);
};

/* Without a tracer these do nothing, and so does the end of a span that has not begun. Only a
 * frame has a shard. */
static inline void span_begin(const struct tracer *tracer, struct span *span, enum span_kind kind,
                              uint64_t step, uint32_t variable)
{
    if (tracer)
        *span = (struct span){tracer->now_ns(), .step = step, .variable = variable, .kind = kind};
}

static inline void span_end(struct tracer *tracer, struct span *span, const struct remote *shard)
{
    if (tracer && span->begin_ns) {
        span->end_ns = tracer->now_ns();
        tracer->span_ended(tracer, span, shard);
    }
    span->begin_ns = 0;
}
