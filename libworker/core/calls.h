/* A worker's collective calls: their cutting into pieces, and their ends.
 * Nothing here touches a channel; pieces.c carries what this queues.
 *
 * A call is one or more flows, and a flow a row of pieces. The flows of a stream go in order, with
 * a window of pieces under way. Each communicator is a stream, and so is each direction and tag
 * between two ranks, so that none can hold up another. */
#pragma once

#include <sys/queue.h>

#include "libworker/core/comms.h"
#include "libworker/core/links.h"
#include "libworker/core/requests.h"
#include "libworker/core/sites.h"

struct piece {
    STAILQ_ENTRY(piece) link;
    struct flow *flow;
    Pb__Contribution header; /* but for its ticket, slot and roster */
    const uint8_t *in;
    uint8_t *out;
    float *residual; /* of `in`, or NULL */
    uint32_t count;  /* of elements */
};

STAILQ_HEAD(piece_list, piece);

struct calls {
    const struct client_config *config;
    const struct membership *member;
    struct links *links;
    struct requests *requests;
    struct comms *comms;

    TAILQ_HEAD(, call) open; /* oldest first, with those that failed and were not waited for */
    LIST_HEAD(, stream) streams;
    struct piece_list *queued; /* by link */
    struct piece_list spare;
    struct sites sites;
    int64_t last_id;
    Pb__Call last;       /* of the call with that id */
    int64_t blocking_id; /* for which the thread that joined waits, or did last */
    bool starved;        /* of memory for a piece */

    uint64_t weight; /* of this step's means */
    bool weighed;    /* it has made one */
    bool spoilt;     /* a call of this step has met a loss */
    int donor;       /* or -1. The broadcast of another root that has gone spoils only itself */

    struct departure *departures; /* of other ranks, in the order in which they were heard of */
    uint32_t departure_count;
    uint64_t stalled_ms; /* since a piece last came back, while some are out */
};

void calls_init(struct calls *calls);
void calls_free(struct calls *calls);

/* Of a checked order. Returns the call's id, or an LW_E* code. A call has nothing to do for what a
 * rank sends to itself in an all_to_all, or for a communicator of one. */
int64_t calls_begin(struct calls *calls, const struct order *order, struct error *error);

/* LW_OK, CLIENT_WAIT or a failure. With `takes` a failure is reported only once. */
int calls_result(struct calls *calls, int64_t id, bool takes, struct error *error);

void calls_note_blocking(struct calls *calls, int64_t id);

/* The one that blocks the thread that joined, or else the oldest that is under way, or NULL. */
const Pb__Call *calls_awaited(const struct calls *calls);

/* `text` is to outlive the heartbeat. */
void calls_describe(const struct calls *calls, Pb__Heartbeat *heartbeat, struct call_text *text);

/* For a token that the caller has just been handed. */
void calls_begin_step(struct calls *calls);
void calls_set_weight(struct calls *calls, uint64_t weight);
void calls_set_donor(struct calls *calls, int donor);

/* ---- For the channels' thread */

/* When the links have been made, and when they are gone, which fails every call under way. */
bool calls_open(struct calls *calls);
void calls_close(struct calls *calls);

/* The piece that a link is to send next, or NULL. The second takes it back once it is answered. */
struct piece *calls_take_piece(struct calls *calls, uint32_t link);
void calls_end_piece(struct calls *calls, struct piece *piece, bool missing);
void calls_drop_piece(struct calls *calls, struct piece *piece);

/* One lane says that a rank has gone. False when out of memory. */
bool calls_hear_gone(struct calls *calls, const Pb__Gone *gone);

/* While bytes are on their way or a link is silent, no rank is to blame for the time. */
void calls_tick(struct calls *calls, uint64_t awake_ms);

/* Fixed ranks cannot go on without that shard. */
void calls_describe_loss(const struct calls *calls, const struct remote *shard, const char *reason,
                         struct error *text);

/* Returns an LW_E* code, with its reason, if some call can never end. */
int calls_find_doom(const struct calls *calls, struct error *reason);
