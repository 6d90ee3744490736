#include "psd/psctl/drain.h"

#include <stdio.h>
#include <string.h>

/* A member that is alive is heard every second. */
#define HEARD_MS 2000
#define CHANGE_MS 2000 /* that a set which can change takes for it, at most */

static uint64_t now_ms(const struct console *console)
{
    return console->roll.now_ms;
}

/* Returns false if the connection is lost first. */
static bool await_answer(struct console *console, const struct informant *informant)
{
    while (informant->expected)
        console_wait(console, informant->address.text);
    return informant->report != NULL;
}

/* The answer is then its `report`. */
static bool ask(struct console *console, struct informant *informant, const Pb__Survey *survey)
{
    if (!await_answer(console, informant))
        return false;
    informant_ask(informant, *survey);
    return await_answer(console, informant);
}

static bool is_absent(const Pb__Charter *charter, const char *address)
{
    for (size_t i = 0; i < charter->n_absent; i++) {
        if (strcmp(charter->absent[i], address) == 0)
            return true;
    }
    return false;
}

static void print_rest(const Pb__Charter *charter)
{
    printf("%zu shard%s\n", charter->n_members, charter->n_members == 1 ? " remains" : "s remain");
}

/* ---- A member that runs */

/* Shards learn of each other from their first client, which may be this one. */
static int found_set(struct console *console, struct informant *target, struct error *error)
{
    if (console_connect(console, error) < 0 || console_check(console, error) < 0)
        return error_wrap(error,
                          "%s is in no set yet, so --ps must name all shards that it belongs with",
                          target->address.text);
    if (!console->roll.charter && shard_set_found(&console->shards, error) < 0)
        return -1;
    uint64_t until_ms = now_ms(console) + CHANGE_MS;
    while (ask(console, target, &(Pb__Survey)PB__SURVEY__INIT) && !target->charter &&
           now_ms(console) < until_ms)
        console_wait(console, NULL);
    return 0;
}

static bool holds(const Pb__Placement *placement, uint64_t member)
{
    for (size_t i = 0; i < placement->n_parts; i++) {
        if (placement->parts[i]->owner == member || placement->parts[i]->copy == member)
            return true;
    }
    return false;
}

static struct error describe_wait(const struct roll *roll, const struct informant *target,
                                  uint64_t member)
{
    struct error text;
    const Pb__Placement *first = NULL;
    size_t count = 0;
    for (size_t i = 0; roll->charter && i < roll->charter->n_jobs; i++) {
        const Pb__Placement *placement = roll->charter->jobs[i];
        if (holds(placement, member) && (count++ == 0 || *placement->failure))
            first = placement;
    }
    if (roll_trouble(roll)) {
        error_format(&text, "%s", roll_trouble(roll));
        return text;
    }
    if (!first) {
        error_format(&text, "%s to leave its set", target->address.text);
        return text;
    }
    error_format(&text, "the job %s", shell_word(first->job).text);
    if (count > 1)
        error_append(&text, " and %zu more", count - 1);
    error_append(&text, " to move off %s", target->address.text);
    if (*first->failure)
        error_append(&text, "; the last try failed: %s", first->failure);
    else if (!first->next_id)
        error_append(&text, "%s", ", or to end if it has fixed ranks");
    return text;
}

static int check_refusal(const struct informant *target, struct error *error)
{
    return target->report && *target->report->refusal
               ? error_set(error, "cannot drain %s: %s", target->address.text,
                           target->report->refusal)
               : 0;
}

static int await_leaving(struct console *console, struct informant *target, uint64_t member,
                         struct error *error)
{
    const struct roll *roll = &console->roll;
    Pb__Survey survey = PB__SURVEY__INIT;
    survey.drain = true;
    struct error address = {""}; /* by which the set knows it */
    uint64_t asked_ms = 0, heard_ms = now_ms(console);
    for (const Pb__Member *known = NULL;
         !roll->charter || (known = charter_member(roll->charter, member));) {
        error_format(&address, "%s", known ? known->address : "");
        /* It turns back if all the others go first. */
        if (target->report && target->report->self == member && target->charter &&
            (!asked_ms || now_ms(console) - asked_ms >= HEARD_MS)) {
            if (ask(console, target, &survey) && check_refusal(target, error) < 0 &&
                target->report->self == member)
                return -1;
            asked_ms = now_ms(console) + 1;
        }
        if (target->report || (roll_any_member(roll) && !roll_trouble(roll)))
            heard_ms = now_ms(console);
        if (now_ms(console) - heard_ms >= GREETING_TIMEOUT_MS)
            return error_set(error, "lost %s before it had left its set: %s", target->address.text,
                             target->loss.text);
        console_wait(console, describe_wait(roll, target, member).text);
    }
    if (is_absent(roll->charter, address.text) && !target->exited)
        return error_set(error,
                         "the set has given %s up before it had drained; psctl status says what "
                         "that has cost",
                         target->address.text);
    return 0;
}

int drain_member(struct console *console, const char *address, struct error *error)
{
    struct informant *target = roll_list(&console->roll, address);
    if (!target)
        return error_set(error, "out of memory");
    if (await_answer(console, target) && !target->charter && found_set(console, target, error) < 0)
        return -1;
    if (!target->report && target->spoke)
        return error_set(error, "cannot reach %s: %s", address, target->loss.text);
    if (!target->report)
        return error_set(error,
                         "cannot reach %s: %s. If psd is surely not running there, run 'psctl "
                         "drain --lost %s' with another member in --ps",
                         address, target->loss.text, address);
    if (!target->charter)
        return error_set(error, "cannot drain %s: it is in no set", address);
    if (console->roll.charter && console->roll.charter->set != target->charter->set)
        return error_set(error, "%s is in another set than the shards of --ps", address);
    /* A set that is asleep may wake and let it go before it has told of the others. */
    for (size_t i = 0; i < target->charter->n_members; i++)
        roll_list(&console->roll, target->charter->members[i]->address);
    if (await_leaving(console, target, target->report->self, error) < 0)
        return -1;
    printf("%s has left the set; ", address);
    print_rest(console->roll.charter);
    return 0;
}

/* ---- A member that is gone */

static uint64_t member_at(const Pb__Charter *charter, const char *address)
{
    for (size_t i = 0; i < charter->n_members; i++) {
        if (strcmp(charter->members[i]->address, address) == 0)
            return charter->members[i]->id;
    }
    return 0;
}

static bool is_awaited(const Pb__Charter *charter, const char *address)
{
    bool found = member_at(charter, address) != 0;
    for (size_t i = 0; i < charter->n_jobs; i++) {
        for (size_t part = 0; part < charter->jobs[i]->n_parts; part++)
            found |= strcmp(charter->jobs[i]->parts[part]->lost_at, address) == 0;
    }
    return found;
}

/* A member that has not given that one up, of those the one that has heard it last. */
static const struct informant *find_doubter(const struct roll *roll, uint64_t member,
                                            uint64_t *silent_ms)
{
    const struct informant *doubter = NULL;
    *silent_ms = UINT64_MAX;
    EACH_INFORMANT(informant, roll)
    {
        for (size_t i = 0; informant_is_member(informant) && i < informant->report->n_contacts;
             i++) {
            const Pb__SetReport__Contact *contact = informant->report->contacts[i];
            if (contact->member == member && !contact->lost && contact->silent_ms < *silent_ms) {
                doubter = informant;
                *silent_ms = contact->silent_ms;
            }
        }
    }
    return doubter;
}

/* A psd that has started there since, and is idle, shows that the old one is gone. */
static bool is_successor(const struct informant *target)
{
    bool idle = target->list && !target->charter;
    for (size_t i = 0; idle && i < target->list->n_jobs; i++)
        idle = target->list->jobs[i]->phase == PB__PHASE__EMPTY;
    return idle;
}

/* Nobody is told while anybody, this client included, may still hear from it. */
static int await_silence(struct console *console, const struct informant *target,
                         struct error *error)
{
    const struct roll *roll = &console->roll;
    const char *address = target->address.text;
    for (uint64_t began_ms = now_ms(console);;) {
        uint64_t member = roll->charter ? member_at(roll->charter, address) : 0, silent_ms = 0;
        const struct informant *doubter = find_doubter(roll, member, &silent_ms);
        if ((target->report || target->spoke) && !is_successor(target))
            return error_set(error,
                             "%s still answers, so it is not lost; to take it out of the set, run "
                             "'psctl drain %s'",
                             address, address);
        if (doubter && silent_ms < HEARD_MS && now_ms(console) - began_ms >= 2 * HEARD_MS)
            return error_set(error, "%s still hears from %s, so it is not lost",
                             doubter->address.text, address);
        if (!doubter && !target->expected && !roll_is_expecting(roll))
            return 0;
        struct error what;
        error_format(&what, "%s to have been silent for the shards' --timeout", address);
        console_wait(console, what.text);
    }
}

/* Each member has its own spelling for the shards on its host. */
static const char *spell_for(const struct informant *informant, const char *address)
{
    const Pb__Charter *own = informant->report->charter;
    const Pb__Member *member = charter_member(own, member_at(informant->roll->charter, address));
    for (size_t i = 0; !member && i < own->n_absent; i++) {
        if (strcmp(informant->charter->absent[i], address) == 0)
            return own->absent[i];
    }
    return member ? member->address : address;
}

static int vouch(struct console *console, const char *address, struct error *error)
{
    uint32_t accepted = 0;
    error_format(error, "no member of its set answers; name one with --ps");
    EACH_INFORMANT(informant, &console->roll)
    {
        if (!informant_is_member(informant) || !await_answer(console, informant) ||
            !informant->report || !informant_is_member(informant))
            continue;
        Pb__Survey survey = PB__SURVEY__INIT;
        survey.lost = (char *)spell_for(informant, address);
        if (!ask(console, informant, &survey))
            continue;
        if (*informant->report->refusal)
            error_format(error, "%s refuses: %s", informant->address.text,
                         informant->report->refusal);
        else
            accepted++;
    }
    return accepted > 0 ? 0 : error_wrap(error, "cannot give up %s", address);
}

int drain_lost(struct console *console, const char *address, struct error *error)
{
    const struct roll *roll = &console->roll;
    console->roll.wants_lists = true;
    const struct informant *target = roll_list(&console->roll, address);
    if (!target)
        return error_set(error, "out of memory");
    console_call_roll(console);
    if (await_silence(console, target, error) < 0)
        return -1;
    EACH_INFORMANT(informant, roll)
    {
        if (!roll->charter && informant->report)
            return error_set(error,
                             "the shard at %s is in no set that keeps copies, so nobody can take "
                             "over from %s; start psd in its place, and list that one",
                             informant->address.text, address);
    }
    if (vouch(console, address, error) < 0)
        return -1;
    for (uint64_t until_ms = now_ms(console) + CHANGE_MS;
         is_awaited(roll->charter, address) && now_ms(console) < until_ms;)
        console_wait(console, NULL);
    if (is_awaited(roll->charter, address)) {
        struct error trouble;
        error_format(&trouble, "%s", roll_trouble(roll) ? roll_trouble(roll) : "its next vote");
        text_clean(trouble.text);
        printf("the set takes %s for dead, and still waits for %s\n", address, trouble.text);
    } else {
        printf("the set has given %s up; ", address);
        print_rest(roll->charter);
    }
    return 0;
}
