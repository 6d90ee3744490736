/* Where a client reports what it does, for a timeline. The host supplies the time. */
#ifndef LW_CORE_TRACER_H
#define LW_CORE_TRACER_H

#include "proto/point.h"
#include "proto/shard_set.h"

#define NO_VARIABLE UINT32_MAX

enum span_kind {
    SPAN_JOIN, /* from the start, or from a loss, to the roster */
    SPAN_STEP, /* from one token to the next */
    SPAN_WAIT, /* the caller's */
    SPAN_PUSH, /* a frame, until the kernel has its last byte */
    SPAN_PULL, /* a frame, from its header to its last byte */
};

struct span {
    uint64_t begin_ns; /* 0: it has not begun, or there is no tracer */
    enum span_kind kind;
    uint64_t step;
    bool for_token;    /* of a wait */
    uint32_t variable; /* a frame's first, or NO_VARIABLE */

    /* Of a frame. */
    const struct remote *shard;
    uint32_t lane, bytes;
    bool several; /* variables */
};

/* Called with the client's lock held. */
struct tracer {
    uint64_t (*now_ns)(void);
    void (*span_ended)(struct tracer *tracer, const struct span *span);
    void (*joined)(struct tracer *tracer, uint32_t worker, struct point point);

    /* A shard's answer, just received, and its payload. NULL if the shards are not to be asked. */
    void (*slices_came)(struct tracer *tracer, const struct remote *shard, const Pb__Slices *answer,
                        const uint8_t *payload, size_t size_bytes);
};

/* Without a tracer these do nothing, and so does the end of a span that has not begun. */
static inline void span_begin(const struct tracer *tracer, struct span *span, enum span_kind kind,
                              uint64_t step, uint32_t variable)
{
    if (tracer)
        *span = (struct span){tracer->now_ns(), kind, step, .variable = variable};
}

static inline void span_end(struct tracer *tracer, struct span *span)
{
    if (tracer && span->begin_ns)
        tracer->span_ended(tracer, span);
    span->begin_ns = 0;
}

#endif
