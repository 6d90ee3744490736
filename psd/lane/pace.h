/* A lane's account of how its peers keep up: what each moves, how long its steps take, and how long
 * the others wait for it. A chunk costs a few additions, and the clock is read once for each peer
 * and step.
 *
 * A peer has delivered a sync step when it has pushed, or abstained from, all of the lane's chunks.
 * From the step's first delivery on, the job waits for every peer that it still needs. */
#ifndef PSD_LANE_PACE_H
#define PSD_LANE_PACE_H

#include "psd/lane/lane.h"

struct peer;
struct slot;

struct peer_pace {
    struct worker_counts counts;
    uint64_t next_step;    /* it has delivered all before this one */
    uint32_t pushes;       /* in the step that it is delivering */
    bool in_time;          /* with the newest step that it delivered */
    uint64_t began_ns;     /* when it could begin its step, or 0 if that is unknown */
    uint64_t charged_ns;   /* counts.waited_ns covers the time until then */
    uint64_t seen_updates; /* of the probe, in the value that it was sent last */
};

struct lane_pace {
    struct traffic traffic;
    uint32_t pushable;        /* slots that are not frozen */
    const struct slot *probe; /* the first of them, by which staleness is measured */

    /* The newest step that anyone has delivered, and its deliveries that came in time. */
    uint64_t next_step;
    uint32_t deliveries;
    uint64_t first_ns, last_ns;

    uint64_t caught_up_ns;
};

void pace_init(struct lane *lane);

/* Before the gradient is applied. */
void pace_note_push(struct peer *peer, const struct slot *slot, size_t size_bytes);

/* The peer gets the value as it is now. */
void pace_note_value(struct peer *peer, const struct slot *slot, size_t size_bytes);

/* Before the peer's floor rises to `floor`. */
void pace_note_floor(struct peer *peer, uint64_t floor);

/* Before the peer is taken from its lane. */
void pace_note_going(struct peer *peer);

/* Whether others have delivered a step that this peer is to deliver too, and has not. */
bool pace_owes_newest_step(const struct peer *peer);

/* Brings the waits that are under way up to now. */
void pace_catch_up(struct lane *lane);

#endif
