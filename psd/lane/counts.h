/* What a shard counts for its operators. Every number here only grows. */
#ifndef PSD_LANE_COUNTS_H
#define PSD_LANE_COUNTS_H

#include <stdbool.h>

#include "proto/psd.pb-c.h"

/* Of tensors alone, over sockets or through shared memory. */
struct traffic {
    uint64_t gradient_bytes, value_bytes;
};

/* Since the worker joined. WorkerReport in psd.proto says what each means. */
struct worker_counts {
    struct traffic traffic;
    uint64_t steps, waited_ns;
    uint64_t timed_steps, step_ns;
    uint64_t probes, stale_updates;
};

/* Waits are brought up to date at every tick, so a longer gap means that this process stood still.
 * That is no worker's fault. */
#define STANDSTILL_NS ((uint64_t)3000000000)

static inline void traffic_add(struct traffic *sum, struct traffic more)
{
    sum->gradient_bytes += more.gradient_bytes;
    sum->value_bytes += more.value_bytes;
}

/* A lane that adds in rank order does not read a gradient before its turn, and so cannot tell who
 * was late. The token queue times the waits of such a job. */
static inline bool spec_adds_in_turn(const Pb__Job *spec)
{
    return spec->deterministic && !spec->aggregate;
}

#endif
