/* A lane's side of copying. Each closed step of a chunk goes to every replica that has the chunk,
 * and until all have acknowledged it the chunk is pending: it does not change, and no worker sees
 * it. So a replica has whatever a worker has seen, and an owner that has been replaced gives
 * nothing out. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"
#include "psd/lane/feed_plan.h"
#include "psd/lane/feed_rows.h"
#include "psd/lane/rule.h"

/* The user fills the first group. */
struct feeder {
    const struct holdings *holdings;
    struct shelf *shelf;
    const struct point *reach;
    const uint64_t *barrier; /* the lane's newest */
    void *owner;
    uint64_t (*version_of)(void *owner, uint32_t index);
    void (*release)(void *owner, uint32_t index); /* it is no longer pending */
    void (*wake)(void *context);                  /* a feed is level, or broken */
    void *context;

    LIST_HEAD(, feed) feeds;
    uint32_t *pending; /* by chunk */
    uint64_t all_pending;
    uint32_t stepping_count; /* the chunks that are not frozen */
    struct kept_step *steps; /* by chunk, once there has been a feed */
    float *sums;
    size_t sums_bytes;
};

/* Returns false when out of memory. It is to be freed even then, which releases nothing. */
bool feeder_init(struct feeder *feeder);
void feeder_free(struct feeder *feeder);

/* `feed` gets NULL if the two lanes share nothing, and `sections` a bit for each that they do.
 * False when out of memory. */
bool feeder_add(struct feeder *feeder, const struct feed_plan *plan, struct feed **feed,
                uint8_t *sections);
void feed_connect(struct feed *feed, struct channel *channel);
void feeder_end(struct feeder *feeder, enum feed_role role);
void feeder_tick(struct feeder *feeder, uint64_t awake_ms, uint64_t limit_ms);

/* Leaves `reason` as it is unless one has broken. */
void feeder_find_loss(const struct feeder *feeder, enum feed_role role, struct error *reason);
bool feeder_is_level(const struct feeder *feeder); /* with the next placement */

/* ---- What happens to the chunks. None is pending when it does. */

/* Adds the step's gradients up, and returns them as one. */
struct closing feeder_keep_sum(struct feeder *feeder, uint32_t index,
                               const struct closing *closing);
void feeder_note_step(struct feeder *feeder, uint32_t index, bool empty);
void feeder_note_overwrite(struct feeder *feeder, uint32_t index);

/* ---- And to the rows. Gradients go with the anchor's next step, and values make it pending. */

void feeder_note_rows(struct feeder *feeder, const Pb__CopyRows *news, const struct row_term *term);

static inline bool feeder_has_feeds(const struct feeder *feeder)
{
    return !LIST_EMPTY(&feeder->feeds);
}
