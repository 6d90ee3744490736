#include "psd/psctl/roll.h"

#include <stdlib.h>
#include <string.h>

#define ASK_EVERY_MS 500

/* A member that the others have not heard for so long is not waited for as long as the rest. */
#define SUSPECT_SILENCE_MS 2500
#define SUSPECT_PATIENCE_MS 500

/* ---- Charters */

struct informant *roll_any_member(const struct roll *roll)
{
    EACH_INFORMANT(informant, roll)
    {
        if (informant_is_member(informant))
            return informant;
    }
    return NULL;
}

bool informant_is_member(const struct informant *informant)
{
    const Pb__Charter *newest = informant->roll->charter;
    return newest && informant->charter && informant->charter->set == newest->set &&
           charter_member(newest, informant->report->self);
}

static bool is_news(const struct roll *roll, const Pb__Charter *charter, bool whole)
{
    const Pb__Charter *known = roll->charter;
    return !charter->asleep &&
           (!known || (charter->set == known->set &&
                       charter->epoch + (whole && !roll->whole) > known->epoch));
}

static const Pb__Member *member_at(const struct informant *informant)
{
    const Pb__Charter *charter = informant->roll->charter;
    for (size_t i = 0; charter && i < charter->n_members; i++) {
        if (strcmp(charter->members[i]->address, informant->address.text) == 0)
            return charter->members[i];
    }
    return NULL;
}

struct informant *roll_find(const struct roll *roll, const Pb__Member *member)
{
    struct informant *found = NULL;
    EACH_INFORMANT(informant, roll)
    {
        if (informant_is_member(informant) && informant->report->self == member->id)
            return informant;
        found = strcmp(informant->address.text, member->address) == 0 ? informant : found;
    }
    return found;
}

uint64_t roll_silence_ms(const struct roll *roll, uint64_t member)
{
    uint64_t least_ms = UINT64_MAX;
    EACH_INFORMANT(informant, roll)
    {
        for (size_t i = 0; informant_is_member(informant) && i < informant->report->n_contacts;
             i++) {
            const Pb__SetReport__Contact *contact = informant->report->contacts[i];
            if (contact->member == member)
                least_ms = min_u64(least_ms, contact->silent_ms);
        }
    }
    return least_ms == UINT64_MAX ? 0 : least_ms;
}

const Pb__Member *roll_find_silent(const struct roll *roll)
{
    EACH_INFORMANT(informant, roll)
    {
        for (size_t i = 0; informant_is_member(informant) && i < informant->report->n_contacts;
             i++) {
            const Pb__SetReport__Contact *contact = informant->report->contacts[i];
            const Pb__Member *member = charter_member(roll->charter, contact->member);
            if (member && !contact->lost && contact->silent_ms >= SUSPECT_SILENCE_MS)
                return member;
        }
    }
    return NULL;
}

uint32_t roll_patience_ms(const struct roll *roll, uint64_t member)
{
    return roll_silence_ms(roll, member) >= SUSPECT_SILENCE_MS ? SUSPECT_PATIENCE_MS
                                                               : GREETING_TIMEOUT_MS;
}

const char *roll_trouble(const struct roll *roll)
{
    EACH_INFORMANT(informant, roll)
    {
        if (informant_is_member(informant) && *informant->report->trouble)
            return informant->report->trouble;
    }
    return NULL;
}

/* ---- One connection */

static void forget(struct informant *informant)
{
    message_free(informant->report);
    message_free(informant->charter);
    message_free(informant->list);
    informant->report = NULL;
    informant->charter = NULL;
    informant->list = NULL;
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct informant *informant = owner;
    forget(informant);
    informant->channel = NULL;
    informant->open = informant->expected = false;
    informant->spoke = loss != LOSS_BROKEN && loss != LOSS_NONSENSE;
    informant->exited |= loss == LOSS_REFUSED && strcmp(reason, EXIT_REASON) == 0;
    error_format(&informant->loss, "%s", reason);
}

void informant_ask(struct informant *informant, Pb__Survey survey)
{
    survey.with_jobs = informant->roll->wants_lists;
    informant->expected = true;
    informant->asked_ms = informant->roll->now_ms;
    channel_send(informant->channel, &survey.base);
}

static void ask(struct informant *informant)
{
    informant_ask(informant, (Pb__Survey)PB__SURVEY__INIT);
}

static void on_opened(void *owner)
{
    struct informant *informant = owner;
    informant->open = true;
    ask(informant);
}

static int hear_report(struct informant *informant, const struct frame *frame, struct error *error)
{
    forget(informant);
    if (!informant->roll->wants_lists) {
        informant->report = pb__set_report__unpack(NULL, frame->payload_size, frame->payload);
    } else if ((informant->list =
                    pb__job_reports__unpack(NULL, frame->payload_size, frame->payload))) {
        const Pb__SetReport *set = informant->list->set;
        informant->report =
            message_clone(set ? &set->base : &((Pb__SetReport)PB__SET_REPORT__INIT).base);
    }
    const Pb__SetReport *report = informant->report;
    informant->charter = report && report->charter
                             ? charter_read(report->charter, informant->channel->peer, error)
                             : NULL;
    if (!report || (report->charter && !informant->charter))
        return error_set(error, "it sent a malformed report");
    informant->expected = false;
    informant->loss.text[0] = '\0';
    if (informant->charter && is_news(informant->roll, informant->charter, true))
        roll_note(informant->roll, message_clone(&informant->charter->base), true);
    return 0;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct informant *informant = owner;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type != MESSAGE_REPORT || !informant->expected)
        return frame_unexpected(frame, error);
    return hear_report(informant, frame, error);
}

static void dial(struct informant *informant)
{
    static const struct channel_handler handler = {
        .opened = on_opened, .receive = receive, .lost = lose};
    struct roll *roll = informant->roll;
    informant->asked_ms = roll->now_ms;
    informant->channel = net_dial(roll->net, &informant->address, -1);
    informant->expected = informant->channel && !informant->loss.text[0];
    if (informant->channel)
        channel_start(informant->channel, SIDE_CLIENT, roll->secret, &handler, informant);
    else
        error_format(&informant->loss, "out of memory");
}

static void tick(struct informant *informant)
{
    struct channel *channel = informant->channel;
    const Pb__Member *member = member_at(informant);
    bool due = informant->roll->now_ms - informant->asked_ms >= ASK_EVERY_MS;
    uint32_t limit_ms = roll_patience_ms(informant->roll, member ? member->id : 0);
    if (!channel) {
        if (due && (member || informant->listed))
            dial(informant);
    } else if (informant->open && !informant->expected) {
        if (due)
            ask(informant);
    } else if (channel_count_silence(channel, ROLL_TICK_MS, false) >= limit_ms) {
        channel_lose(channel, LOSS_BROKEN, "it does not answer");
    }
}

/* ---- All of them */

static struct informant *add(struct roll *roll, const char *address)
{
    struct informant **link = &roll->informants;
    while (*link && strcmp((*link)->address.text, address) != 0)
        link = &(*link)->next;
    struct error ignored; /* it has been parsed before */
    if (*link || !(*link = calloc(1, sizeof **link)))
        return *link;
    (*link)->roll = roll;
    address_parse(&(*link)->address, address, &ignored);
    dial(*link);
    return *link;
}

struct informant *roll_list(struct roll *roll, const char *address)
{
    struct informant *informant = add(roll, address);
    if (informant)
        informant->listed = true;
    return informant;
}

void roll_note(struct roll *roll, Pb__Charter *charter, bool whole)
{
    if (!charter || !is_news(roll, charter, whole)) {
        message_free(charter);
        return;
    }
    message_free(roll->charter);
    roll->charter = charter;
    roll->whole = whole;
    for (size_t i = 0; i < charter->n_members; i++)
        add(roll, charter->members[i]->address);
}

void roll_forget(struct roll *roll)
{
    for (size_t i = 0; i < roll->charter->n_members; i++)
        roll_list(roll, roll->charter->members[i]->address);
    message_free(roll->charter);
    roll->charter = NULL;
}

void roll_tick(struct roll *roll)
{
    roll->now_ms += ROLL_TICK_MS;
    EACH_INFORMANT(informant, roll)
    tick(informant);
}

bool roll_is_expecting(const struct roll *roll)
{
    EACH_INFORMANT(informant, roll)
    {
        const Pb__Member *member = member_at(informant);
        if (informant->expected &&
            (!roll->charter || (member && roll_find(roll, member) == informant) ||
             informant_is_member(informant)))
            return true;
    }
    return false;
}

void roll_free(struct roll *roll)
{
    for (struct informant *informant; (informant = roll->informants);) {
        roll->informants = informant->next;
        forget(informant);
        free(informant);
    }
    message_free(roll->charter);
}
