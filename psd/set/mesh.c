#include "psd/set/mesh.h"

#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"
#include "psd/job/budget.h"

/* A process that is dying may still accept a connection, so a few are tried without a pause. */
#define HASTY_DIALS 8

struct visitor {
    struct mesh *mesh;
    TAILQ_ENTRY(visitor) link;
    struct channel *channel;
};

/* Unlike the ticks' clock, this one has moved on when a process wakes from a freeze. */
static uint64_t now_ms(const struct mesh *mesh)
{
    return mesh->env->config->now_ns() / 1000000;
}

void mesh_init(struct mesh *mesh)
{
    TAILQ_INIT(&mesh->contacts);
    TAILQ_INIT(&mesh->callers);
}

static Pb__Word *unpack(const struct frame *frame, struct error *error)
{
    Pb__Word *word = frame->type == MESSAGE_BEAT
                         ? pb__word__unpack(NULL, frame->payload_size, frame->payload)
                         : NULL;
    if (!word)
        frame_unexpected(frame, error);
    return word;
}

/* ---- Asking */

static void on_opened(void *owner)
{
    struct contact *contact = owner;
    contact->open = true;
    contact->mesh->hooks->speak(contact->mesh, contact);
}

static int on_answer(void *owner, const struct frame *frame, struct error *error)
{
    struct contact *contact = owner;
    if (frame->type == MESSAGE_HEARTBEAT) {
        contact->silent_ms = contact_is_lost(contact) ? contact->silent_ms : 0;
        return 0;
    }
    Pb__Word *word = unpack(frame, error);
    if (!word)
        return -1;
    contact->hasty_dials = 0;
    contact->strays = ((const Pb__Beat *)frame->header)->set == 0;
    contact->lease_ms =
        min_u64(word->sent_ms, now_ms(contact->mesh)) + min_u64(word->patience_ms, UINT32_MAX);
    contact->mesh->hooks->answered(contact->mesh, contact, frame->header, &word);
    message_free(word);
    return 0;
}

static void dial(struct contact *contact);

static void on_lost(void *owner, enum loss loss, const char *reason)
{
    struct contact *contact = owner;
    bool exited = loss == LOSS_REFUSED && strcmp(reason, EXIT_REASON) == 0;
    bool replaced = loss == LOSS_REJECTED && contact->open;
    bool dies = contact->kind == CONTACT_MEMBER && !contact->dead &&
                (exited || replaced || contact->channel->turned_away);
    contact->strays = contact->channel->turned_away;
    contact->channel = NULL;
    contact->open = false;
    budget_count_connections(contact->mesh->env->budget, -1);
    error_format(&contact->trouble, "%s", reason);
    if (dies) {
        contact->dead = true;
        contact->exited = exited;
        contact->foreign = replaced && strcmp(reason, FOREIGN_REASON) == 0;
        contact->proven = now_ms(contact->mesh) < contact->lease_ms;
        contact->mesh->hooks->died(contact->mesh);
    } else if (contact->kind == CONTACT_MEMBER && contact->hasty_dials++ < HASTY_DIALS) {
        dial(contact);
    }
}

static void dial(struct contact *contact)
{
    static const struct channel_handler handler = {
        .opened = on_opened, .receive = on_answer, .lost = on_lost};
    const struct job_env *env = contact->mesh->env;
    if (contact->dead ||
        !(contact->channel = env->config->host->dial(env->config->host, &contact->address)))
        return;
    budget_count_connections(env->budget, 1);
    channel_start(contact->channel, SIDE_CLIENT, env->config->secret, &handler, contact);
}

static void hang_up(struct contact *contact)
{
    if (!contact->channel)
        return;
    channel_close(contact->channel);
    budget_count_connections(contact->mesh->env->budget, -1);
    contact->channel = NULL;
    contact->open = false;
}

struct contact *mesh_add(struct mesh *mesh, enum contact_kind kind, uint64_t id,
                         const char *address)
{
    struct contact *contact = malloc(sizeof *contact);
    if (!contact)
        return NULL;
    *contact = (struct contact){mesh, .kind = kind, .id = id};
    address_parse(&contact->address, address, &contact->trouble);
    TAILQ_INSERT_TAIL(&mesh->contacts, contact, link);
    dial(contact);
    return contact;
}

void mesh_remove(struct contact *contact)
{
    hang_up(contact);
    TAILQ_REMOVE(&contact->mesh->contacts, contact, link);
    message_free(contact->word);
    message_free(contact->candidate);
    free(contact);
}

struct contact *mesh_find(const struct mesh *mesh, uint64_t id)
{
    EACH_CONTACT(contact, mesh) {
        if (id && contact->id == id)
            return contact;
    }
    return NULL;
}

bool mesh_dials(const struct mesh *mesh, const char *address)
{
    EACH_CONTACT(contact, mesh) {
        if (!contact->id && strcmp(contact->address.text, address) == 0)
            return true;
    }
    return false;
}

void mesh_ask(struct contact *contact, const Pb__Beat *beat, Pb__Word *word)
{
    word->sent_ms = now_ms(contact->mesh);
    channel_send_packed(contact->channel, &beat->base, &word->base);
}

void mesh_speak_to_members(struct mesh *mesh)
{
    EACH_CONTACT(contact, mesh) {
        if (contact->open && contact->kind == CONTACT_MEMBER)
            mesh->hooks->speak(mesh, contact);
    }
}

void contact_enrol(struct contact *contact)
{
    contact->kind = CONTACT_MEMBER;
}

void contact_note_answer(struct contact *contact, const char *trouble)
{
    error_format(&contact->trouble, "%s", trouble);
    contact->answered = true;
    contact->silent_ms = 0;
}

void contact_condemn(struct contact *contact)
{
    contact->dead = contact->proven = true;
    error_format(&contact->trouble, "the operator says that it is gone");
    hang_up(contact);
}

void mesh_forgive(struct mesh *mesh)
{
    EACH_CONTACT(contact, mesh)
        contact->silent_ms = min_u64(contact->silent_ms, mesh->env->config->timeout_ms / 2);
}

/* ---- Answering */

static struct channel *see_off(struct visitor *caller)
{
    struct channel *channel = caller->channel;
    TAILQ_REMOVE(&caller->mesh->callers, caller, link);
    budget_count_connections(caller->mesh->env->budget, -1);
    free(caller);
    return channel;
}

static int on_question(void *owner, const struct frame *frame, struct error *error)
{
    struct visitor *caller = owner;
    Pb__Word *word = unpack(frame, error);
    if (!word)
        return -1;
    if (caller->mesh->hooks->asked(caller->mesh, caller->channel, frame->header, &word, error) < 0)
        channel_refuse(see_off(caller), true, "%s", error->text);
    message_free(word);
    return 0;
}

static void on_caller_lost(void *owner, enum loss loss UNUSED, const char *reason UNUSED)
{
    see_off(owner);
}

void mesh_accept(struct mesh *mesh, struct channel *channel)
{
    static const struct channel_handler handler = {.receive = on_question, .lost = on_caller_lost};
    struct visitor *caller = malloc(sizeof *caller);
    if (!caller) {
        channel_refuse(channel, false, "psd is out of memory");
        return;
    }
    *caller = (struct visitor){mesh, .channel = channel};
    TAILQ_INSERT_TAIL(&mesh->callers, caller, link);
    budget_count_connections(mesh->env->budget, 1);
    channel_adopt(channel, &handler, caller);
}

/* Silence grows by ticks, each of which may count twice its length. */
void mesh_answer(struct mesh *mesh, struct channel *channel, const Pb__Beat *beat,
                 const Pb__Word *asked, Pb__Word *word)
{
    const struct contact *contact = mesh_find(mesh, beat->to);
    uint64_t timeout_ms = mesh->env->config->timeout_ms;
    uint64_t used_ms = heartbeat_ms((uint32_t)timeout_ms) + (contact ? contact->silent_ms : 0);
    word->sent_ms = asked->sent_ms;
    word->patience_ms = contact && contact->dead ? 0 : timeout_ms - min_u64(used_ms, timeout_ms);
    channel_send_packed(channel, &beat->base, &word->base);
}

/* ---- Time */

/* A connection that has gone quiet is replaced while there is still time for another. */
void mesh_tick(struct mesh *mesh, uint64_t awake_ms)
{
    uint64_t timeout_ms = mesh->env->config->timeout_ms;
    EACH_CONTACT(contact, mesh) {
        contact->silent_ms += awake_ms;
        if (contact->channel &&
            channel_count_silence(contact->channel, awake_ms, false) >= timeout_ms / 2) {
            hang_up(contact);
            error_format(&contact->trouble, "it does not answer");
        }
        if (!contact->channel)
            dial(contact);
        else if (contact->open)
            mesh->hooks->speak(mesh, contact);
    }
    for (struct visitor *caller = TAILQ_FIRST(&mesh->callers), *next; caller; caller = next) {
        next = TAILQ_NEXT(caller, link);
        if (channel_count_silence(caller->channel, awake_ms, false) >= timeout_ms + REMINDER_MS)
            channel_close(see_off(caller));
    }
}

void mesh_pulse(struct mesh *mesh)
{
    for (struct visitor *at = TAILQ_FIRST(&mesh->callers); at; at = TAILQ_NEXT(at, link))
        channel_send(at->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
}

void mesh_close(struct mesh *mesh, const char *farewell)
{
    EACH_CONTACT(contact, mesh)
        mesh_remove(contact);
    for (struct visitor *caller = TAILQ_FIRST(&mesh->callers), *next; caller; caller = next) {
        next = TAILQ_NEXT(caller, link);
        channel_refuse(see_off(caller), false, "%s", farewell);
    }
}
