/* How the members agree on the next charter: one instance of Paxos for each epoch. Nothing of it is
 * stored, since a shard that starts again is another member.
 *
 * A motion carries when every member that is not lost has voted, and the voters are a majority, or
 * half with the oldest member, or all that are not proven dead. The last is safe because a member
 * that died within its lease had not given this one up, and so decided nothing without it. */
#pragma once

#include "proto/charter.h"
#include "psd/set/mesh.h"

/* The user fills the first group. */
struct council {
    struct mesh *mesh;
    /* The charter as this member would have it next, or NULL when out of memory. Unless `anyway`,
     * also NULL if that would change nothing. */
    Pb__Charter *(*draft)(struct council *council, bool anyway);

    const Pb__Charter *charter;
    uint64_t self;

    uint64_t promised, accepted;
    Pb__Charter *value; /* that it has accepted */

    bool obliged; /* it has moved something in this epoch, and must see the epoch end */
    Pb__Word__Motion motion;
    uint64_t ballot, highest;
    Pb__Charter *proposal;
    uint64_t proposal_ballot; /* with which somebody had accepted that */
    uint32_t defeats, pause_ticks;
};

/* `charter` lasts until the next call, and may be NULL. */
void council_begin_epoch(struct council *council, const Pb__Charter *charter, uint64_t self);

/* Goes as far as the votes allow. Returns the next charter once it is agreed, for the caller to
 * take. */
Pb__Charter *council_advance(struct council *council);

/* These three are for words of a member in the same epoch. The last two take `proposal`, which is
 * the word's as read here, or NULL. */
void council_ask(const struct council *council, const struct contact *contact, Pb__Word *word);
void council_answer(struct council *council, const Pb__Word *asked, Pb__Charter *proposal,
                    Pb__Word *answer);
void council_hear(struct council *council, struct contact *contact, const Pb__Word *answer,
                  Pb__Charter *proposal);

void council_tick(struct council *council);

/* Whoever it has been giving way to may be dead. */
void council_hurry(struct council *council);

/* Whether those who are not lost could carry a motion. */
bool council_has_quorum(const struct council *council);
