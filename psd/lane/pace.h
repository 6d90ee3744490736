/* What a lane measures of its peers: the bytes that each moves, how stale its gradients are, its
 * deliveries for the ledger, and the spans of a trace. A chunk costs a few additions.
 *
 * A peer has delivered a sync step when it has pushed, or abstained from, all of the lane's chunks.
 */
#pragma once

#include "psd/lane/holding.h"
#include "psd/lane/ledger.h"

struct pace {
    const struct holdings *holdings;
    uint64_t (*thread_cpu_ns)(void); /* may be NULL */
    struct ledger ledger;
    uint32_t pushable;           /* chunks that take gradients */
    const struct holding *probe; /* the first of them, by which staleness is measured */
};

/* One peer's part. */
struct meter {
    struct pace *pace;
    struct account account;
    uint64_t step;   /* that it is delivering, */
    uint32_t pushes; /* so far */
    uint64_t own_ns; /* as it last said */

    uint64_t after_late_step; /* a late step counts once, however many chunks it had */
    uint64_t seen_updates;    /* of the probe, in the value that it was sent last */
    bool probed;              /* since it was told of its delays */
    uint64_t told_cpu_ns;
};

void pace_init(struct pace *pace, const struct holdings *holdings, uint32_t lane,
               uint64_t (*now_ns)(void), uint64_t (*thread_cpu_ns)(void));

void meter_start(struct meter *meter, struct pace *pace, uint32_t worker, const char *name,
                 bool mapped);
void meter_enroll(struct meter *meter, uint64_t first_step);

/* A Work frame is about to be taken. The second is for one that has been, while there is a ring. */
void meter_note_work(struct meter *meter, const Pb__Work *work);
void meter_trace_work(const struct meter *meter, const Pb__Work *work, uint64_t begin_ns,
                      bool updated);

/* Before the gradient is applied. */
void meter_note_push(struct meter *meter, const struct holding *holding, size_t size_bytes,
                     bool late);

/* The peer gets the value as it is now, unless the size is 0. */
void meter_note_value(struct meter *meter, const struct holding *holding, size_t size_bytes);

/* Once a step returns `room` filled in, and otherwise NULL. */
Pb__Delays *meter_delays(struct meter *meter, Pb__Delays *room);
