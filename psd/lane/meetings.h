/* Collectives on a lane. Workers cut a call into pieces, and all parties bring each piece to the
 * same lane. When the last has come, the lane combines what they give, in the order of their ranks,
 * and answers those who take. It knows nothing of a call's shape.
 *
 * Fixed ranks say how many parties there are. Otherwise the parties are the step's roster, and one
 * that goes abstains, so that all who stay get the same outcome. */
#pragma once

#include "proto/call.h"
#include "psd/lane/answers.h"
#include "psd/lane/leftovers.h"
#include "psd/lane/slot.h"

/* One worker's side. */
struct attendee {
    LIST_ENTRY(attendee) link;
    struct meetings *meetings;
    struct peer *peer;
    struct seat seat;
    struct answers answers;
    struct block *arriving;
    uint32_t open_pieces;
    struct leftovers leftovers;
};

/* The user fills the first group. */
struct meetings {
    struct slots *slots;
    struct blocks blocks;

    LIST_HEAD(, attendee) attendees;
    struct meeting **buckets;
    struct operand *operands; /* room for combining one meeting */
    void **outputs;
    uint32_t room;
};

void meetings_free(struct meetings *meetings);

/* None of that world can go on. Each hears why before it hears that another has gone for it. */
void meetings_tell_discord(struct meetings *meetings, uint64_t world, const char *reason);

void attendee_enter(struct attendee *attendee, struct meetings *meetings, struct peer *peer,
                    struct seat seat);

/* While its peer is still there. The other ranks of its world are told the reason, unless that is
 * NULL. */
void attendee_leave(struct attendee *attendee, const char *reason);

/* As a channel's `route` and `receive`, for a Contribution. */
void *attendee_route(struct attendee *attendee, const struct frame *frame, struct error *error);
int attendee_receive(struct attendee *attendee, const struct frame *frame, struct error *error);
