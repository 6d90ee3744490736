#include "psd/set/set.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"
#include "psd/set/wishes.h"

void set_stir(const struct set *set)
{
    set->env->config->host->wake(set->env->config->host);
}

Pb__Member set_describe_self(const struct set *set)
{
    const struct shard_config *config = set->env->config;
    Pb__Member member = PB__MEMBER__INIT;
    member.id = set->self;
    member.address = (char *)set->address;
    member.local_address = (char *)config->local_address;
    member.lanes = config->lane_count;
    member.machine = config->machine;
    member.network = config->network;
    member.disk = config->disk ? 1 + config->disk->named : 0;
    return member;
}

Pb__Word set_begin_word(const struct set *set, Pb__Beat *beat, uint64_t to)
{
    Pb__Word word = set->progress ? *set->progress : (Pb__Word)PB__WORD__INIT;
    *beat = (Pb__Beat)PB__BEAT__INIT;
    beat->set = set->charter ? set->charter->set : 0;
    beat->from = set->self;
    beat->to = to;
    word.epoch = set->charter ? set->charter->epoch : 0;
    return word;
}

/* ---- Contacts */

static bool is_absent(const Pb__Charter *charter, const char *address)
{
    for (size_t i = 0; i < charter->n_absent; i++) {
        if (strcmp(charter->absent[i], address) == 0)
            return true;
    }
    return false;
}

static bool must_wake(const struct set *set)
{
    return set->draining || set->council.obliged || wishes_have_candidate(&set->mesh);
}

static bool is_recent_candidate(const struct set *set, const struct contact *contact)
{
    return contact->kind == CONTACT_CANDIDATE &&
           set->env->clock->now_ms - contact->asked_ms <=
               (uint64_t)set->env->config->timeout_ms + REMINDER_MS;
}

/* A set that is asleep has none but candidates, until there is a reason to wake it. */
static void match_contacts(struct set *set)
{
    const Pb__Charter *charter = set->charter;
    EACH_CONTACT(contact, &set->mesh) {
        if (!charter && !set->joining_ms && !is_recent_candidate(set, contact))
            mesh_remove(contact);
    }
    set->admits = false;
    if (!charter)
        return;
    bool talks = !charter->asleep || must_wake(set);
    EACH_CONTACT(contact, &set->mesh) {
        bool member = talks && contact->id && charter_member(charter, contact->id);
        bool stays = contact->kind == CONTACT_ABSENT ? is_absent(charter, contact->address.text)
                                                     : is_recent_candidate(set, contact);
        if (member)
            contact_enrol(contact);
        else if (!stays)
            mesh_remove(contact);
    }
    for (size_t i = 0; talks && i < charter->n_members; i++) {
        const Pb__Member *member = charter->members[i];
        if (member->id != set->self && !mesh_find(&set->mesh, member->id))
            mesh_add(&set->mesh, CONTACT_MEMBER, member->id, member->address);
    }
    for (size_t i = 0; i < charter->n_absent; i++) {
        if (!mesh_dials(&set->mesh, charter->absent[i]))
            mesh_add(&set->mesh, CONTACT_ABSENT, 0, charter->absent[i]);
    }
    set->admits =
        charter->n_members < MAX_MEMBERS && !set->exiting && wishes_have_candidate(&set->mesh);
}

/* ---- Charters */

static void log_changes(const struct set *set, const Pb__Charter *old, const Pb__Charter *new)
{
    const struct log *log = set->env->log;
    if (!new->asleep && (!old || old->asleep || old->set != new->set))
        log_info(log,
                 "this shard is one of a set of %zu, which keeps %u cop%s of each part of a job",
                 new->n_members, new->copies, new->copies == 1 ? "y" : "ies");
    if (!old || old->set != new->set)
        return;
    for (size_t i = 0; i < old->n_members; i++) {
        const Pb__Member *member = old->members[i];
        bool orderly = member->draining || charter_excuses(new, member->id);
        if (!charter_member(new, member->id))
            log_line(log, orderly ? LOG_INFO : LOG_WARNING, "the shard at %s %s; %zu remain%s",
                     member->address, orderly ? "has left the set" : "is lost", new->n_members,
                     new->n_members == 1 ? "s" : "");
    }
    for (size_t i = 0; i < new->n_members; i++) {
        const Pb__Member *member = new->members[i], *before = charter_member(old, member->id);
        if (!before || before->draining != member->draining)
            log_info(log, "the shard at %s %s", member->address,
                     !before            ? "has joined the set"
                     : member->draining ? "is draining"
                                        : "stays");
    }
}

/* Takes it, and it may be NULL. */
static void replace_charter(struct set *set, Pb__Charter *charter)
{
    bool other = !charter || !set->charter || charter->set != set->charter->set;
    EACH_CONTACT(contact, &set->mesh) {
        if (other && contact->kind != CONTACT_CANDIDATE)
            mesh_remove(contact);
    }
    message_free(set->charter);
    set->charter = charter;
    set->joining_ms = 0;
    set->trouble.text[0] = '\0';
    council_begin_epoch(&set->council, charter, set->self);
    set_stir(set);
}

static void ask_to_join(struct set *set, const Pb__Charter *charter)
{
    set->joining_ms = set->env->clock->now_ms + 1;
    for (size_t i = 0; i < charter->n_members; i++) {
        if (!mesh_dials(&set->mesh, charter->members[i]->address))
            mesh_add(&set->mesh, CONTACT_SPONSOR, 0, charter->members[i]->address);
    }
}

/* What it holds is out of date, and the others take it for dead. So it comes back as another. */
static void note_dismissal(struct set *set, Pb__Charter *charter)
{
    const Pb__Member *was = charter_member(set->charter, set->self);
    snprintf(set->address, sizeof set->address, "%s", was->address);
    set->drained = set->draining;
    if (!set->drained)
        log_warning(
            set->env->log,
            "the set has gone on without this shard, which drops what it holds and joins again");
    set->self = random_next(&set->self) | 1;
    replace_charter(set, NULL);
    if (!set->drained && !set->exiting)
        ask_to_join(set, charter);
    message_free(charter);
}

/* Takes it. */
static void adopt(struct set *set, Pb__Charter *charter)
{
    log_changes(set, set->charter, charter);
    if (!charter_awaits(charter, set->forsaken))
        set->forsaken[0] = '\0';
    replace_charter(set, charter);
    match_contacts(set);
    mesh_speak_to_members(&set->mesh);
}

int set_consider(struct set *set, Pb__Charter *charter, const char *invited_at)
{
    const Pb__Charter *own = set->charter;
    bool same = own && own->set == charter->set, named = charter_member(charter, set->self);
    bool is_free = !set_awake(set) && !set->drained && !set->exiting;
    if (named && (same ? charter->epoch > own->epoch : is_free)) {
        adopt(set, charter);
        return 0;
    }
    if (!named && same && charter->epoch >= own->epoch) {
        note_dismissal(set, charter);
        return 0;
    }
    if (!named && is_free && invited_at && !set->joining_ms && set->hooks->is_idle(set) &&
        charter->copies == set->env->config->copies) {
        log_info(set->env->log, "a set has missed a shard at %s, so this one joins it", invited_at);
        snprintf(set->address, sizeof set->address, "%s", invited_at);
        replace_charter(set, NULL);
        ask_to_join(set, charter);
    } else if (!named && is_free && invited_at && set->joining_ms) {
        ask_to_join(set, charter); /* those of --join may be new too */
    }
    message_free(charter);
    return named && !same ? -1 : 0;
}

int set_found(struct set *set, const Pb__Charter *charter, const char *peer, struct error *error)
{
    Pb__Charter *read = charter_read(charter, peer, error);
    if (read && read->epoch == 1 && charter_member(read, set->self) && !set->joining_ms)
        set_consider(set, read, NULL);
    else
        message_free(read);
    return read ? 0 : -1;
}

void set_found_unasked(struct set *set)
{
    Pb__Member self = set_describe_self(set), *members[MAX_MEMBERS] = {&self};
    Pb__Charter charter = PB__CHARTER__INIT;
    struct error ignored;
    charter.n_members = 1;
    charter.members = members;
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->candidate && contact_waits_too(contact) && charter.n_members < MAX_MEMBERS)
            members[charter.n_members++] = contact->candidate;
    }
    charter_found(&charter, set->env->config->copies);
    charter.asleep &= !set->joining_ms;
    set->joining_ms = 0;
    set_found(set, &charter, "", &ignored);
}

bool set_is_first_sponsor(const struct set *set)
{
    const struct contact *first = TAILQ_FIRST(&set->mesh.contacts);
    return set->joining_ms && first && first->fellow == set->self;
}

/* ---- Motions */

static void amend_for_self(const struct set *set, struct draft *draft)
{
    const Pb__Charter *charter = draft->charter;
    uint32_t active = charter_count_active(charter);
    if (set->forsaken[0])
        draft_forsake(draft, set->forsaken);
    if (!set->draining && charter_member(charter, set->self)->draining)
        draft_drain(draft, set->self, false);
    if (!set->draining)
        return;
    if (!charter_member(charter, set->self)->draining && (active > 1 || set->signalled))
        draft_drain(draft, set->self, true);
    active = charter_count_active(charter);
    if (charter_member(charter, set->self)->draining && active > 0 &&
        !charter_employs(charter, set->self) && set->hooks->is_idle(set)) {
        draft_dismiss(draft, set->self, set->signalled);
        draft_excuse(draft, set->self);
    }
}

static Pb__Charter *make_draft(struct council *council, bool anyway)
{
    struct set *set = CONTAINER_OF(council, struct set, council);
    bool wakes = set->charter->asleep;
    if (!anyway && wakes && (set->exiting || !must_wake(set)))
        return NULL;
    struct draft draft = {message_clone(&set->charter->base), .changed = anyway || wakes};
    if (!draft.charter)
        return NULL;
    draft.charter->epoch++;
    draft.charter->n_departed = 0;
    if (wakes)
        set->hooks->amend(set, &draft);
    draft.charter->asleep = false;
    if (!set->exiting)
        wishes_apply(&set->mesh, &draft);
    if (!wakes && !set->exiting)
        set->hooks->amend(set, &draft);
    amend_for_self(set, &draft);
    if (draft.changed && !draft.spoilt)
        return draft.charter;
    message_free(draft.charter);
    return NULL;
}

/* Whoever leaves by its own motion says so as it goes. Else the others find it in their votes. */
static void depart(struct set *set, Pb__Charter *charter)
{
    EACH_CONTACT(contact, &set->mesh) {
        Pb__Beat beat;
        Pb__Word word = set_begin_word(set, &beat, contact->id);
        word.charter = charter;
        if (contact->open && contact->kind == CONTACT_MEMBER)
            mesh_ask(contact, &beat, &word);
    }
    note_dismissal(set, charter);
}

/* A set that has agreed on nothing yet holds nothing. It gives way to another that overlaps it, and
 * does not wait for members that it has lost. */
static bool is_stillborn(const struct set *set)
{
    if (!set_awake(set) || set->charter->epoch > 1)
        return false;
    bool overlaps = false;
    EACH_CONTACT(contact, &set->mesh)
        overlaps |= contact->foreign;
    return overlaps || !council_has_quorum(&set->council);
}

bool set_advance(struct set *set)
{
    if (is_stillborn(set)) {
        set->self = random_next(&set->self) | 1; /* it forgets its votes */
        replace_charter(set, NULL);
        return true;
    }
    match_contacts(set);

    Pb__Charter *agreed = set->charter ? council_advance(&set->council) : NULL;
    if (agreed && charter_member(agreed, set->self))
        adopt(set, agreed);
    else if (agreed)
        depart(set, agreed);
    return agreed != NULL;
}

/* ---- Time */

/* By the sponsor that has most to say. */
static void describe_joining(struct set *set)
{
    const struct contact *told = NULL;
    int best = -1;
    EACH_CONTACT(contact, &set->mesh) {
        int worth = contact_waits_too(contact) || contact->candidate
                        ? 0
                        : 1 + (contact->open && contact->kind == CONTACT_SPONSOR);
        told = worth > best ? contact : told;
        best = worth > best ? worth : best;
    }
    if (set->unsponsored_ms)
        error_format(&set->trouble, "a set to ask for this shard; after --timeout it founds one");
    else if (told)
        error_format(&set->trouble, "%s to let this shard into its set: %s", told->address.text,
                     told->trouble.text[0] ? told->trouble.text : "no answer yet");
}

/* Without --join it has a role of its own, in which it can help to found another. */
static void give_up_on_ended_set(struct set *set)
{
    bool ended = set->joining_ms && set->env->config->sponsor_count == 0;
    EACH_CONTACT(contact, &set->mesh)
        ended &= contact->strays;
    if (!ended)
        return;
    log_warning(set->env->log, "the set that this shard was to join is gone");
    replace_charter(set, NULL);
}

static bool is_last(const struct set *set)
{
    return charter_count_active(set->charter) == !charter_member(set->charter, set->self)->draining;
}

static void give_up_on_vain_drain(struct set *set)
{
    if (!set->charter || !set->draining || set->signalled || !is_last(set))
        return;
    log_warning(set->env->log, "this shard stays, since no other is left to drain to");
    set->draining = false;
}

/* Shards may all be given the same --join. The first of that list founds their set, once all have
 * answered for a timeout, in which a set that misses any of them would have called. */
static void found_if_first(struct set *set, uint64_t awake_ms)
{
    bool founds = set_is_first_sponsor(set) && !set->exiting;
    EACH_CONTACT(contact, &set->mesh)
        founds &= contact_waits_too(contact) || (contact->candidate && !contact->open);
    set->unsponsored_ms = founds ? set->unsponsored_ms + awake_ms : 0;
    if (set->unsponsored_ms >= set->env->config->timeout_ms)
        set_found_unasked(set);
}

void set_tick(struct set *set, uint64_t awake_ms)
{
    uint64_t now_ms = set->env->clock->now_ms;
    mesh_tick(&set->mesh, awake_ms);
    council_tick(&set->council);
    if (!set->charter)
        match_contacts(set);
    give_up_on_ended_set(set);
    give_up_on_vain_drain(set);
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->kind == CONTACT_MEMBER && contact_is_lost(contact) &&
            contact->silent_ms - awake_ms < set->env->config->timeout_ms)
            council_hurry(&set->council);
    }
    if (set->joining_ms)
        found_if_first(set, awake_ms);
    if (set->joining_ms)
        describe_joining(set);
    else if (set->charter)
        wishes_describe_trouble(&set->mesh, set->charter, council_has_quorum(&set->council),
                                &set->trouble);
    if (set->trouble.text[0] && now_ms >= set->quiet_until_ms && !set->exiting) {
        log_line(set->env->log, set->joining_ms ? LOG_INFO : LOG_WARNING, "waiting for %s",
                 set->trouble.text);
        set->quiet_until_ms = now_ms + REMINDER_MS;
    }
}

void set_pulse(struct set *set)
{
    mesh_pulse(&set->mesh);
}

/* ---- The operator */

int set_drain(struct set *set, bool signalled, struct error *error)
{
    if (!set->charter)
        return error_set(error, "it is in no set");
    if (!signalled && set->drain_failure.text[0]) {
        *error = set->drain_failure;
        set->drain_failure.text[0] = '\0';
        return -1;
    }
    if (!signalled && is_last(set)) {
        set->draining = set->signalled;
        return error_set(error,
                         "it is the last shard of its set; add another with psd --join first");
    }
    set->draining = true;
    set->signalled |= signalled;
    set_stir(set);
    return 0;
}

void set_fail_drain(struct set *set, const char *reason)
{
    if (!set->draining || set->signalled)
        return;
    log_warning(set->env->log, "this shard stays, since %s", reason);
    error_format(&set->drain_failure, "%s. Mend that, or send it SIGTERM and keep its folder",
                 reason);
    set->draining = false;
    set_stir(set);
}

void set_note_death(struct set *set)
{
    council_hurry(&set->council);
    set_stir(set);
}

int set_forsake(struct set *set, const char *address, struct error *error)
{
    const Pb__Charter *charter = set_awake(set);
    bool known = charter && is_absent(charter, address);
    EACH_CONTACT(contact, &set->mesh) {
        if (contact->kind != CONTACT_MEMBER || strcmp(contact->address.text, address) != 0)
            continue;
        if (!contact_is_lost(contact))
            return error_set(error, "the shard at %s has not been silent for its --timeout",
                             address);
        contact_condemn(contact);
        known = true;
    }
    if (!known)
        return error_set(error, "its set has no member at %s; psctl status lists them", address);
    snprintf(set->forsaken, sizeof set->forsaken, "%s", address);
    set_note_death(set);
    return 0;
}

void set_note_exit(struct set *set)
{
    set->exiting = true;
}

void set_say_farewell(struct set *set)
{
    set->exiting = true;
    mesh_close(&set->mesh, EXIT_REASON);
}

/* ---- Its life */

void set_init(struct set *set, const struct mesh_hooks *words)
{
    const struct shard_config *config = set->env->config;
    set->mesh = (struct mesh){set->env, .hooks = words};
    set->council = (struct council){&set->mesh, .draft = make_draft};
    set->self = config->instance | 1;
    snprintf(set->address, sizeof set->address, "%s", config->address ? config->address : "");
    mesh_init(&set->mesh);
    set->joining_ms = config->sponsor_count > 0 ? set->env->clock->now_ms + 1 : 0;
    for (uint32_t i = 0; i < config->sponsor_count; i++)
        mesh_add(&set->mesh, CONTACT_SPONSOR, 0, config->sponsors[i].text);
}

void set_free(struct set *set)
{
    mesh_close(&set->mesh, EXIT_REASON);
    council_begin_epoch(&set->council, NULL, 0);
    message_free(set->charter);
    message_free(set->progress);
    set->charter = NULL;
    set->progress = NULL;
    set->joining_ms = 0;
}
