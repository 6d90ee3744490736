/* Why a worker waited: what each step took its caller, which the shards are told, and the sums of
 * what they tell of its delays. */
#pragma once

#include "libworker/core/config.h"

/* Of Delays. */
struct delay_sums {
    uint64_t held_ns, crossing_ns, alone_ns, holding_ns, busy_ns;
    uint32_t shard; /* the busiest */
    bool told;
};

#define CULPRITS 8

struct causes {
    uint64_t own_ns, own_clock_ns, own_serial; /* of the last step that was timed */

    /* Since the last causes_take(). */
    struct delay_sums sums, *by_link;
    uint32_t link_count;
    struct culprit {
        uint32_t worker;
        uint64_t ns; /* over all links, so only their ratios count */
        char name[80];
    } culprits[CULPRITS];
};

/* For as long as there are links. False when out of memory. */
bool causes_open(struct causes *causes, uint32_t link_count);
void causes_close(struct causes *causes);

/* `delays` may be NULL. */
void causes_note_queue(struct causes *causes, const Pb__Delays *delays);
void causes_note_link(struct causes *causes, uint32_t link, uint32_t shard,
                      const Pb__Delays *delays);

void causes_note_own_time(struct causes *causes, uint64_t serial, uint64_t clock_ns);
void causes_take(struct causes *causes, lw_waits *waits);
