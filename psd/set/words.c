#include "psd/set/words.h"

#include <string.h>

#include "proto/base/util.h"

#define WAITING_TOO "it is in no set yet itself"

static struct set *set_of(struct mesh *mesh)
{
    return CONTAINER_OF(mesh, struct set, mesh);
}

static void speak(struct mesh *mesh, struct contact *contact)
{
    const struct set *set = set_of(mesh);
    Pb__Beat beat;
    Pb__Word word = set_begin_word(set, &beat, contact->id);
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
    set_stir(set);
}

/* Returns why it is not let in, for now. */
static const char *hear_joiner(struct set *set, const Pb__Member *joiner, const char *peer,
                               struct error *text)
{
    char room[ADDRESS_BYTES];
    if (!set->charter && !set->joining_ms && set->env->config->count == 1)
        set_found_unasked(set);
    if (set->joining_ms && (!set_is_first_sponsor(set) || joiner->id == set->self))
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
    if (news && set_consider(set, news, invited_at) < 0)
        return error_set(error, "%s", set_awake(set) ? FOREIGN_REASON : "it is exiting");
    if (beat->to && beat->to != set->self)
        return error_set(error, "it has left the set");
    struct error trouble = {""};
    const char *excuse =
        word->joiner ? hear_joiner(set, word->joiner, channel->peer, &trouble) : "";
    Pb__Beat reply;
    Pb__Word answer = set_begin_word(set, &reply, beat->from);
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
        set_stir(set);
    contact_note_answer(contact, word->trouble);
    bool waits = contact->candidate ? !beat->set : strcmp(word->trouble, WAITING_TOO) == 0;
    contact->fellow = waits ? beat->from : 0;
    if (contact->kind == CONTACT_MEMBER && is_of_this_epoch(set, beat, word))
        council_hear(&set->council, contact, word, read_proposal(set, word, peer));
    Pb__Charter *news = word->charter ? charter_read(word->charter, peer, &ignored) : NULL;
    keep_word(set, beat, heard);
    if (news)
        set_consider(set, news, NULL);
}

static void died(struct mesh *mesh)
{
    set_note_death(set_of(mesh));
}

const struct mesh_hooks words_hooks = {speak, asked, answered, died};

int words_accept(struct set *set, struct channel *channel, const struct frame *frame,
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

void words_tell_progress(struct set *set, Pb__Progress **jobs, size_t count, bool bequeaths)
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

const Pb__Word *words_progress_of(const struct set *set, uint64_t member)
{
    const struct contact *contact = mesh_find(&set->mesh, member);
    if (member == set->self)
        return set->progress;
    return contact && contact->word && contact->word->edition &&
                   contact->word->epoch == set->charter->epoch
               ? contact->word
               : NULL;
}
