/* The tracer of one worker: it turns what the client and its shards report into slices. */
#pragma once

#include "libworker/core/tracer.h"
#include "libworker/libworker.h"

struct exchange_tracer {
    struct tracer tracer;
    lw_trace *trace; /* set by the owner; NULL for none */
    const Pb__Job *spec;
    char prefix[16]; /* of its tracks, if the trace has had another worker */
};

/* Returns the tracer for a client's config, or NULL if there is no trace. `spec` outlives it. */
struct tracer *exchange_tracer_start(struct exchange_tracer *self, const Pb__Job *spec,
                                     uint32_t shard_count);
