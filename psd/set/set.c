#include "psd/set/set.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"
#include "psd/set/wishes.h"

#define WAITING_TOO "it is in no set yet itself"

static struct set *set_of(struct mesh *mesh)
{
    return CONTAINER_OF(mesh, struct set, mesh);
}

static void stir(const struct set *set)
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
        const struct contact *contact = mesh_find(&set->mesh, member->id);
        bool orderly = member->draining || (contact && contact->exited);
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
    stir(set);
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

/* Takes it. Returns -1 if it is of another set that claims this shard. */
static int consider(struct set *set, Pb__Charter *charter, const char *invited_at)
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
        consider(set, read, NULL);
    else
        message_free(read);
    return read ? 0 : -1;
}

/* ---- Words */

static Pb__Word begin_word(const struct set *set, Pb__Beat *beat, uint64_t to)
{
    Pb__Word word = set->progress ? *set->progress : (Pb__Word)PB__WORD__INIT;
    *beat = (Pb__Beat)PB__BEAT__INIT;
    beat->set = set->charter ? set->charter->set : 0;
    beat->from = set->self;
    beat->to = to;
    word.epoch = set->charter ? set->charter->epoch : 0;
    return word;
}

static void speak(struct mesh *mesh, struct contact *contact)
{
    const struct set *set = set_of(mesh);
    Pb__Beat beat;
    Pb__Word word = begin_word(set, &beat, contact->id);
    Pb__Member self = set_describe_self(set);
    word.address = contact->address.text;
    word.joiner = contact->kind == CONTACT_SPONSOR ? &self : NULL;
    if (contact->kind == CONTACT_ABSENT ||
        (contact->kind == CONTACT_MEMBER && contact->epoch < word.epoch))
        word.charter = set->charter;
    if (contact->kind == CONTACT_MEMBER)
        council_ask(&set->council, contact, &word);
    mesh_ask(contact, &beat, &word);
}

static bool is_of_this_epoch(const struct set *set, const Pb__Beat *beat, const Pb__Word *word)
{
    return set->charter && beat->set == set->charter->set && word->epoch == set->charter->epoch &&
           charter_member(set->charter, beat->from);
}

static Pb__Charter *read_proposal(const struct set *set, const Pb__Word *word, const char *peer)
{
    struct error ignored;
    Pb__Charter *proposal = word->proposal ? charter_read(word->proposal, peer, &ignored) : NULL;
    if (!proposal || (proposal->set == set->charter->set && proposal->epoch == word->epoch + 1))
        return proposal;
    message_free(proposal);
    return NULL;
}

static void keep_word(struct set *set, const Pb__Beat *beat, Pb__Word **word)
{
    struct contact *contact = mesh_find(&set->mesh, beat->from);
    if (!contact || !set->charter || beat->set != set->charter->set)
        return;
    const Pb__Word *known = contact->word;
    contact->epoch = max_u64(contact->epoch, (*word)->epoch);
    if (known && known->edition >= (*word)->edition && known->epoch >= (*word)->epoch)
        return;
    message_free(contact->word);
    contact->word = *word;
    *word = NULL;
    stir(set);
}

/* A lone shard needs no client to tell it of its set, and nor does the first of some that wait for
 * each other. Those all begin together, since each may have files of a job's checkpoint. */
static void found_unasked(struct set *set)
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

static bool is_first_sponsor(const struct set *set)
{
    const struct contact *first = TAILQ_FIRST(&set->mesh.contacts);
    return set->joining_ms && first && first->fellow == set->self;
}

/* Returns why it is not let in, for now. */
static const char *hear_joiner(struct set *set, const Pb__Member *joiner, const char *peer,
                               struct error *text)
{
    char room[ADDRESS_BYTES];
    if (!set->charter && !set->joining_ms && set->env->config->count == 1)
        found_unasked(set);
    if (set->joining_ms && (!is_first_sponsor(set) || joiner->id == set->self))
        return WAITING_TOO;
    if (joiner->disk < set_describe_self(set).disk)
        return "it would not keep the set's checkpoints; give it a --checkpoint-dir like the "
               "others'";
    if (!member_is_sound(joiner) || (set->charter && charter_member(set->charter, joiner->id)))
        return "";
    if (set->charter && set->charter->n_members == MAX_MEMBERS)
        return "its set has reached the limit of 128 shards";
    struct contact *contact = mesh_find(&set->mesh, joiner->id);
    const char *address = address_seen_from(joiner->address, peer, room);
    if (!contact && (contact = mesh_add(&set->mesh, CONTACT_CANDIDATE, joiner->id, address)) &&
        (!(contact->candidate = message_clone(&joiner->base)) ||
         !message_set_text(&contact->candidate->address, address))) {
        mesh_remove(contact);
        contact = NULL;
    }
    if (!contact)
        return "it is out of memory";
    contact->asked_ms = set->env->clock->now_ms;
    if (contact->trouble.text[0])
        error_format(
            text, "it cannot reach this shard at %s (%s); name an address that it can in --listen",
            address, contact->trouble.text);
    else if (!set->charter)
        return set->joining_ms ? WAITING_TOO
                               : "its shards have not met yet; they do when a worker starts";
    else if (set->trouble.text[0])
        error_format(text, "it waits for %s", set->trouble.text);
    return text->text;
}

static int asked(struct mesh *mesh, struct channel *channel, const Pb__Beat *beat, Pb__Word **heard,
                 struct error *error)
{
    struct set *set = set_of(mesh);
    const Pb__Word *word = *heard;
    char room[ADDRESS_BYTES];
    if (beat->to && beat->to != set->self)
        return error_set(error, "another shard has that address now");
    Pb__Charter *news = word->charter ? charter_read(word->charter, channel->peer, error) : NULL;
    const char *invited_at =
        beat->to ? NULL : address_seen_from(word->address, channel->peer, room);
    if (news && consider(set, news, invited_at) < 0)
        return error_set(error, "%s", set_awake(set) ? FOREIGN_REASON : "it is exiting");
    if (beat->to && beat->to != set->self)
        return error_set(error, "it has left the set");
    struct error trouble = {""};
    const char *excuse =
        word->joiner ? hear_joiner(set, word->joiner, channel->peer, &trouble) : "";
    Pb__Beat reply;
    Pb__Word answer = begin_word(set, &reply, beat->from);
    answer.trouble = (char *)excuse;
    if (is_of_this_epoch(set, beat, word))
        council_answer(&set->council, word, read_proposal(set, word, channel->peer), &answer);
    else if (set->charter && beat->set == set->charter->set && word->epoch <= answer.epoch)
        answer.charter = set->charter;
    mesh_answer(mesh, channel, &reply, word, &answer);
    keep_word(set, beat, heard);
    return 0;
}

/* News of a charter may remove the contact, so that comes last. */
static void answered(struct mesh *mesh, struct contact *contact, const Pb__Beat *beat,
                     Pb__Word **heard)
{
    struct set *set = set_of(mesh);
    const Pb__Word *word = *heard;
    const char *peer = contact->channel->peer;
    struct error ignored;
    if (contact->kind == CONTACT_MEMBER && contact_is_lost(contact) &&
        !council_has_quorum(&set->council))
        mesh_forgive(mesh);
    if (!contact->answered || contact_is_lost(contact) || word->motion)
        stir(set);
    contact_note_answer(contact, word->trouble);
    bool waits = contact->candidate ? !beat->set : strcmp(word->trouble, WAITING_TOO) == 0;
    contact->fellow = waits ? beat->from : 0;
    if (contact->kind == CONTACT_MEMBER && is_of_this_epoch(set, beat, word))
        council_hear(&set->council, contact, word, read_proposal(set, word, peer));
    Pb__Charter *news = word->charter ? charter_read(word->charter, peer, &ignored) : NULL;
    keep_word(set, beat, heard);
    if (news)
        consider(set, news, NULL);
}

static void died(struct mesh *mesh)
{
    council_hurry(&set_of(mesh)->council);
    stir(set_of(mesh));
}

int set_accept(struct set *set, struct channel *channel, const struct frame *frame,
               struct error *error)
{
    mesh_accept(&set->mesh, channel);
    return channel->closed ? 0 : channel->handler->receive(channel->owner, frame, error);
}

/* ---- Progress */

static bool is_same_progress(const Pb__Progress *a, const Pb__Progress *b)
{
    return strcmp(a->job, b->job) == 0 && a->stage == b->stage && a->next_id == b->next_id &&
           a->stamp == b->stamp && a->blank == b->blank && !a->halt == !b->halt;
}

void set_tell_progress(struct set *set, Pb__Progress **jobs, size_t count, bool bequeaths)
{
    bool same =
        set->progress && set->progress->n_jobs == count && set->progress->bequeaths == bequeaths;
    for (size_t i = 0; same && i < count; i++)
        same = is_same_progress(jobs[i], set->progress->jobs[i]);
    Pb__Word word = PB__WORD__INIT;
    word.n_jobs = count;
    word.jobs = jobs;
    word.bequeaths = bequeaths;
    word.edition = set->editions + 1;
    Pb__Word *copy = same ? NULL : message_clone(&word.base);
    if (!copy)
        return;
    message_free(set->progress);
    set->progress = copy;
    set->editions++;
    mesh_speak_to_members(&set->mesh);
}

const Pb__Word *set_progress_of(const struct set *set, uint64_t member)
{
    const struct contact *contact = mesh_find(&set->mesh, member);
    if (member == set->self)
        return set->progress;
    return contact && contact->word && contact->word->edition &&
                   contact->word->epoch == set->charter->epoch
               ? contact->word
               : NULL;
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
        !charter_employs(charter, set->self) && set->hooks->is_idle(set))
        draft_dismiss(draft, set->self, set->signalled);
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
        Pb__Word word = begin_word(set, &beat, contact->id);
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
    bool founds = is_first_sponsor(set) && !set->exiting;
    EACH_CONTACT(contact, &set->mesh)
        founds &= contact_waits_too(contact) || (contact->candidate && !contact->open);
    set->unsponsored_ms = founds ? set->unsponsored_ms + awake_ms : 0;
    if (set->unsponsored_ms >= set->env->config->timeout_ms)
        found_unasked(set);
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
    stir(set);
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
    stir(set);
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
    died(&set->mesh);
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

void set_init(struct set *set)
{
    static const struct mesh_hooks hooks = {speak, asked, answered, died};
    const struct shard_config *config = set->env->config;
    set->mesh = (struct mesh){set->env, .hooks = &hooks};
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
