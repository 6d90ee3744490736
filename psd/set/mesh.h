/* A shard's connections to other shards, and what they tell of who is alive. It dials each of its
 * contacts and asks there, and answers whoever has dialled it. Only an answer proves a contact. */
#pragma once

#include <sys/queue.h>

#include "psd/job/env.h"

#define FOREIGN_REASON "it is in another set"

enum contact_kind {
    CONTACT_MEMBER,
    CONTACT_CANDIDATE, /* it has asked to be let in */
    CONTACT_ABSENT,    /* an address at which a shard is to be invited */
    CONTACT_SPONSOR,   /* a member of the set that this shard is to join */
};

struct contact {
    struct mesh *mesh;
    TAILQ_ENTRY(contact) link;
    enum contact_kind kind;
    uint64_t id; /* 0 for whoever is there */
    struct address address;

    struct channel *channel;
    bool open, answered;
    bool strays;          /* no shard of any set was there, when it last tried */
    uint32_t hasty_dials; /* since it last answered */
    uint64_t silent_ms;
    uint64_t lease_ms; /* until then it cannot have given this shard up */
    bool dead;
    bool proven;  /* it died within its lease, or the operator vouches for it */
    bool foreign; /* it has joined another set before it heard of this one */
    bool exited;  /* in good order */
    struct error trouble;

    /* The user's. */
    uint64_t epoch; /* of this set, which it is known to have */
    uint64_t ballot;
    Pb__Word__Motion vote; /* in that ballot */
    Pb__Word *word;        /* its newest, for its progress */
    Pb__Member *candidate;
    uint64_t asked_ms; /* when that last asked */
    uint64_t fellow;   /* its id if it has answered that it waits to join a set too, or 0 */
};

struct mesh_hooks {
    /* Calls mesh_ask(). */
    void (*speak)(struct mesh *mesh, struct contact *contact);
    /* Both may take the word, and leave NULL. The first calls mesh_answer(), or fails. */
    int (*asked)(struct mesh *mesh, struct channel *channel, const Pb__Beat *beat, Pb__Word **word,
                 struct error *error);
    void (*answered)(struct mesh *mesh, struct contact *contact, const Pb__Beat *beat,
                     Pb__Word **word);
    void (*died)(struct mesh *mesh);
};

/* The user fills the first group. */
struct mesh {
    const struct job_env *env;
    const struct mesh_hooks *hooks;

    TAILQ_HEAD(, contact) contacts;
    TAILQ_HEAD(, visitor) callers;
};

/* The loop may remove its own contact, and no other. */
#define EACH_CONTACT(contact, mesh)                                                                \
    for (struct contact * (contact) = TAILQ_FIRST(&(mesh)->contacts), *next_##contact;             \
         (next_##contact = (contact) ? TAILQ_NEXT(contact, link) : NULL), (contact);               \
         (contact) = next_##contact)

void mesh_init(struct mesh *mesh);

/* Tells all callers `farewell`. */
void mesh_close(struct mesh *mesh, const char *farewell);

/* Dials at once. NULL when out of memory. */
struct contact *mesh_add(struct mesh *mesh, enum contact_kind kind, uint64_t id,
                         const char *address);
void mesh_remove(struct contact *contact);

struct contact *mesh_find(const struct mesh *mesh, uint64_t id);

/* Whether it has a contact for whoever is at that address. */
bool mesh_dials(const struct mesh *mesh, const char *address);

/* Takes over a connection whose first frame is a Beat, and which delivers that again. */
void mesh_accept(struct mesh *mesh, struct channel *channel);

/* Both fill in the word's times. */
void mesh_ask(struct contact *contact, const Pb__Beat *beat, Pb__Word *word);
void mesh_answer(struct mesh *mesh, struct channel *channel, const Pb__Beat *beat,
                 const Pb__Word *asked, Pb__Word *word);

void mesh_speak_to_members(struct mesh *mesh);
void mesh_tick(struct mesh *mesh, uint64_t awake_ms);

/* Tells its callers that it is alive, while it cannot answer. */
void mesh_pulse(struct mesh *mesh);

/* From `answered`. */
void contact_note_answer(struct contact *contact, const char *trouble);

/* It is a member from now on. */
void contact_enrol(struct contact *contact);

/* The operator's word that it is dead. */
void contact_condemn(struct contact *contact);

/* The silent ones get a little longer, as after a partition that may be healing. */
void mesh_forgive(struct mesh *mesh);

static inline bool contact_is_lost(const struct contact *contact)
{
    return contact->dead || contact->silent_ms >= contact->mesh->env->config->timeout_ms;
}

static inline bool contact_waits_too(const struct contact *contact)
{
    return contact->open && contact->fellow;
}
