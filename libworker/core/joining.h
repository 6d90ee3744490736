/* From connections to the roster. One worker at a time holds shard 0's lead; it asks every shard
 * for its state, starts or recovers the job if need be, and attaches. Over a long link it
 * saves round trips, as docs/protocol.md describes. */
#pragma once

#include "libworker/core/exchange.h"
#include "libworker/core/holding.h"
#include "libworker/core/plan.h"
#include "libworker/core/row_relay.h"

struct joining {
    const struct client_config *config;
    struct membership *member;
    struct controls *controls;
    struct links *links;
    const struct requests *requests;
    struct exchange *exchange;
    struct seeds *seeds;
    struct holding *holding;

    bool hurries; /* a shard is far, so it sends what it can without waiting for answers */
    struct {
        bool due, state_due; /* from shard 0, for its Claim and a Query behind that */
        bool withheld, has_looked;
        uint32_t most_workers;
    } lead;
    bool enlisted_due;

    struct view *views; /* by shard */
    struct plan plan;
    uint64_t stamp; /* of the generation that it attaches to */
    uint64_t random;
    bool restarted;
    struct part mixed;      /* a checkpoint whose parts are of different uploads */
    struct control *holder; /* of the part of a checkpoint that it fetches */
    struct row_relay relay;
    uint64_t now_ms, connected_ms, resume_ms, suspicion_ms;
};

/* Goes on as far as the answers allow. Returns LW_OK, LW_DONE if this worker's job has ended at the
 * plan's point, or an LW_E* code for the plan's reason. */
int joining_advance(struct joining *joining, uint64_t now_ms);

/* As its connections close. */
void joining_forget(struct joining *joining);

/* From a control connection's `drained`. */
void joining_send(struct joining *joining, const struct control *to);

int joining_receive(struct joining *joining, struct control *from, const struct frame *frame,
                    struct error *error);
