/* What a worker asks of the token queue on shard 0, and the answers. Only requests_send() touches a
 * channel. */
#pragma once

#include "libworker/core/causes.h"
#include "libworker/core/controls.h"

struct requests {
    const struct client_config *config;
    const struct controls *controls;
    struct causes *causes;

    Pb__Token token;   /* that the caller holds, or held last */
    struct point last; /* where the job ends, once that is known */
    bool store_last;   /* shard 0 wants the state there at once */
    bool contributed;  /* to the job, beyond a first step that may never have arrived */
    Pb__Broken broken; /* the newest such step, */
    bool broken_due;   /* of which shard 0 has yet to hear */

    /* This ends with the membership. */
    struct conversation {
        bool asked, ask_due, flush_told, flush_due;
        bool has_set; /* values or state, since it last asked for a token */
        bool has_next, has_last;
        bool halts; /* the queue, for a move */
        Pb__Token next;
        uint64_t received;  /* as in Attach */
        uint64_t used;      /* for Leave, */
        struct point named; /* as is the furthest that a Work frame may have named */
    } now;
};

/* Asks for the next token, once. `flushed` says that every push has been applied. */
void requests_ask(struct requests *requests, bool flushed);
void requests_ask_again(struct requests *requests); /* of a queue that has taken over */
void requests_note_halt(struct requests *requests, bool halts);
void requests_note_set(struct requests *requests);

/* `variable` may be -1. */
void requests_note_broken(struct requests *requests, int64_t variable);
void requests_send(struct requests *requests);

int requests_receive_token(struct requests *requests, const struct frame *frame,
                           struct error *error);
void requests_note_last(struct requests *requests, struct point last, bool store);

/* Hands the caller the next token, or an observer one that says what its values are of. */
void requests_take_token(struct requests *requests);
void requests_observe(struct requests *requests, uint64_t step, uint64_t position);

/* From now on the shards may hear of the token's step, so it cannot be handed back. */
void requests_use_token(struct requests *requests);

void requests_forget(struct requests *requests);
