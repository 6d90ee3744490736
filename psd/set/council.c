#include "psd/set/council.h"

#include "proto/base/util.h"

#define NONE PB__WORD__MOTION__NONE
#define PREPARE PB__WORD__MOTION__PREPARE
#define ACCEPT PB__WORD__MOTION__ACCEPT

#define MAX_PAUSE_TICKS 8

static void replace(Pb__Charter **field, Pb__Charter *charter)
{
    message_free(*field);
    *field = charter;
}

void council_begin_epoch(struct council *council, const Pb__Charter *charter, uint64_t self)
{
    message_free(council->value);
    message_free(council->proposal);
    *council = (struct council){council->mesh, council->draft, charter, .self = self};
    EACH_CONTACT(contact, council->mesh)
        contact->ballot = 0;
}

static bool has_voted(const struct council *council, const struct contact *contact)
{
    return contact->ballot == council->ballot && contact->vote == council->motion;
}

/* With `counted`, by the votes that have come. Otherwise as if all would that can. */
static bool carries(const struct council *council, bool counted)
{
    const Pb__Charter *charter = council->charter;
    size_t votes = 0, proven = 0;
    bool has_oldest = false;
    for (size_t i = 0; i < charter->n_members; i++) {
        uint64_t id = charter->members[i]->id;
        const struct contact *contact = mesh_find(council->mesh, id);
        bool lost = contact && contact_is_lost(contact);
        bool votes_too = id == council->self ||
                         (!lost && (!counted || (contact && has_voted(council, contact))));
        if (!votes_too && !lost)
            return false;
        votes += votes_too;
        proven += lost && contact->proven;
        has_oldest |= votes_too && i == 0;
    }
    return 2 * votes + has_oldest > charter->n_members || votes + proven == charter->n_members;
}

bool council_has_quorum(const struct council *council)
{
    return carries(council, false);
}

/* ---- Proposing */

/* Two who keep outbidding each other come to wait for different times. */
static void give_way(struct council *council, uint64_t ballot)
{
    uint64_t random = council->self + ballot;
    council->highest = max_u64(council->highest, ballot);
    council->defeats += council->motion != NONE;
    council->motion = NONE;
    council->pause_ticks =
        2 + (uint32_t)(random_next(&random) % (1 + min_u64(council->defeats, MAX_PAUSE_TICKS)));
}

static bool has_business(struct council *council)
{
    if (council->obliged)
        return true;
    Pb__Charter *draft = council->draft(council, false);
    message_free(draft);
    return draft != NULL;
}

static void prepare(struct council *council)
{
    uint64_t rank = 0;
    while (council->charter->members[rank]->id != council->self)
        rank++;
    Pb__Charter *known = council->value ? message_clone(&council->value->base) : NULL;
    council->obliged = true;
    if (council->value && !known)
        return;
    replace(&council->proposal, known);
    council->proposal_ballot = council->accepted;
    council->ballot = council->promised = council->highest =
        (council->highest / MAX_MEMBERS + 1) * MAX_MEMBERS + rank;
    council->motion = PREPARE;
    mesh_speak_to_members(council->mesh);
}

static void propose(struct council *council)
{
    if (!council->proposal)
        council->proposal = council->draft(council, true);
    Pb__Charter *value = council->proposal ? message_clone(&council->proposal->base) : NULL;
    if (!value)
        return;
    replace(&council->value, value);
    council->accepted = council->ballot;
    council->motion = ACCEPT;
    mesh_speak_to_members(council->mesh);
}

Pb__Charter *council_advance(struct council *council)
{
    if (council->motion == NONE && council->pause_ticks == 0 && council_has_quorum(council) &&
        has_business(council))
        prepare(council);
    if (council->motion == PREPARE && carries(council, true))
        propose(council);
    if (council->motion != ACCEPT || !carries(council, true))
        return NULL;
    Pb__Charter *agreed = council->proposal;
    council->proposal = NULL;
    council->motion = NONE;
    return agreed;
}

void council_ask(const struct council *council, const struct contact *contact, Pb__Word *word)
{
    if (council->motion == NONE || has_voted(council, contact))
        return;
    word->motion = council->motion;
    word->ballot = council->ballot;
    word->proposal = council->motion == ACCEPT ? council->proposal : NULL;
}

void council_hear(struct council *council, struct contact *contact, const Pb__Word *answer,
                  Pb__Charter *proposal)
{
    bool current = council->motion != NONE && answer->motion == council->motion &&
                   answer->ballot == council->ballot;
    if (current && answer->promised > council->ballot) {
        give_way(council, answer->promised);
    } else if (current && (answer->motion == ACCEPT || !answer->accepted || proposal)) {
        contact->ballot = answer->ballot;
        contact->vote = answer->motion;
        if (answer->motion == PREPARE && answer->accepted > council->proposal_ballot) {
            council->proposal_ballot = answer->accepted;
            replace(&council->proposal, proposal);
            return;
        }
    }
    message_free(proposal);
}

void council_tick(struct council *council)
{
    council->pause_ticks -= council->pause_ticks > 0;
}

void council_hurry(struct council *council)
{
    council->pause_ticks = 0;
}

/* ---- Voting */

void council_answer(struct council *council, const Pb__Word *asked, Pb__Charter *proposal,
                    Pb__Word *answer)
{
    if (asked->motion == NONE || asked->ballot >= MAX_COUNTER ||
        (asked->motion == ACCEPT && !proposal)) {
        message_free(proposal);
        return;
    }
    if (asked->ballot > council->promised) {
        council->promised = asked->ballot;
        give_way(council, asked->ballot);
    }
    if (asked->motion == ACCEPT && asked->ballot == council->promised) {
        council->accepted = asked->ballot;
        replace(&council->value, proposal);
    } else {
        message_free(proposal);
    }
    answer->motion = asked->motion;
    answer->ballot = asked->ballot;
    answer->promised = council->promised;
    answer->accepted = council->accepted;
    answer->proposal = asked->motion == PREPARE ? council->value : NULL;
}
