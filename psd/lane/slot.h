/* The steps of each chunk: it collects gradients until nobody owes one or it has enough, is closed
 * by its rule, and offers the new value. In async mode each gradient is a step of its own. */
#pragma once

#include "proto/base/log.h"
#include "psd/lane/keeper.h"
#include "psd/lane/peer.h"

struct slot {
    const struct rule *rule;
    uint64_t version; /* sync: the step that is open. NEVER without a rule */
    uint32_t cursor;  /* no peer of a lower rank owes that step */
    bool updated;
};

/* The user fills the first group. */
struct slots {
    const struct holdings *holdings;
    struct sums *sums;
    struct peers *peers;
    struct keeper *keeper;
    struct row_step *rows;
    struct feeder *feeder;
    const struct log *log;

    struct slot *at;
    uint64_t passed_barrier; /* by the owner that they were taken over from */
    struct point reach;      /* only steps below it have begun, and can close */
    uint64_t updates;
    uint64_t quiet_settings_until, quiet_overflow_until; /* steps */
    bool
        closed; /* to all changes: until the workers of a take-over are here, or at an async halt */
};

/* Returns false when out of memory. Without `versions`, all chunks are at `reach`. */
bool slots_init(struct slots *slots, const uint64_t *versions, struct point reach);
void slots_free(struct slots *slots);

/* The steps below `horizon` have begun, and a peer may have abstained from some. */
void slots_advance(struct slots *slots, uint64_t horizon, uint64_t position, bool abstained);

/* After peers_enroll() and peers_remove(), with their results. */
void slots_note_enrolled(struct slots *slots, uint64_t first_step);
void slots_note_removed(struct slots *slots, uint32_t worker, uint32_t rank);

/* Its arena is about to go away. */
void slots_note_unmapped(struct slots *slots, uint32_t worker);

void slots_set_closed(struct slots *slots, bool closed);

/* The feeds have acknowledged the chunk. */
void slot_release(struct slots *slots, uint32_t index);

/* Whether the chunk may neither change nor be shown. */
static inline bool slot_is_held(const struct slots *slots, uint32_t index)
{
    return slots->closed || slots->feeder->pending[index] > 0;
}

/* As lane_barrier(). */
void slots_barrier(struct slots *slots, uint64_t serial, struct point point, struct tensors *copy);

/* Whether the peer's gradient of `step` must wait: for a snapshot, or for its turn where the job
 * adds in the order of ranks. Its channel is resumed when that may have changed. */
bool slot_puts_off(struct slots *slots, uint32_t index, const struct peer *peer, uint64_t step);

static inline bool slot_is_past(const struct slots *slots, uint32_t index, uint64_t step)
{
    return !slots->holdings->spec->async && step < slots->at[index].version;
}

/* Each is also a grant of the value. */
void slot_push(struct slots *slots, uint32_t index, struct peer *peer, uint64_t step,
               const struct gradient *gradient);
void slot_pull(struct slots *slots, uint32_t index, struct peer *peer);

/* Due before the chunk is written: snapshots and slow readers take what they need of it. */
void slot_before_change(struct slots *slots, uint32_t index);

/* After a change: if the chunk is held, takes back the offers of it that have not left, and says
 * so. */
bool slot_withhold(struct slots *slots, uint32_t index);
