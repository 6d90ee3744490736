/* One shard's membership of a set: founding, joining, giving others up and leaving. What the
 * charter means for jobs is left to its user. Like the shard, it does no I/O. */
#pragma once

#include "psd/set/amend.h"
#include "psd/set/council.h"

struct set;

struct set_hooks {
    /* Makes the changes that the jobs need. In a set that is asleep, places those that it has. */
    void (*amend)(struct set *set, struct draft *draft);
    /* Whether it holds nothing of any job. */
    bool (*is_idle)(const struct set *set);
};

/* The user fills the first group. Whatever may need set_advance() wakes the shard's host. */
struct set {
    const struct job_env *env;
    const struct set_hooks *hooks;

    struct mesh mesh;
    struct council council;
    Pb__Charter *charter; /* NULL while it is in no set */
    uint64_t self;
    char address[ADDRESS_BYTES];
    uint64_t joining_ms;     /* since then it asks to be let in, unless 0 */
    uint64_t unsponsored_ms; /* for so long, all whom it has asked have been waiting too */
    Pb__Word *progress;      /* its own */
    uint64_t editions;

    bool admits; /* a shard is about to join */
    bool draining, signalled;
    struct error drain_failure;   /* until the operator has heard of it */
    bool drained;                 /* it has left, and may exit */
    bool exiting;                 /* it moves nothing but its own drain */
    char forsaken[ADDRESS_BYTES]; /* by the operator */

    struct error trouble; /* why the set cannot go on, or this shard not join it */
    uint64_t quiet_until_ms;
};

void set_init(struct set *set, const struct mesh_hooks *words);
void set_free(struct set *set);

/* The charter, unless there is none or it is asleep. */
static inline const Pb__Charter *set_awake(const struct set *set)
{
    return set->charter && !set->charter->asleep ? set->charter : NULL;
}

/* The result points into the set and its config. */
Pb__Member set_describe_self(const struct set *set);

/* What each of its words says, with the Beat for that. The result points into the set. */
Pb__Word set_begin_word(const struct set *set, Pb__Beat *beat, uint64_t to);

/* A client's Found. */
int set_found(struct set *set, const Pb__Charter *charter, const char *peer, struct error *error);

/* A lone shard needs no client to tell it of its set, and nor does the first of some that wait for
 * each other. Those all begin together, since each may have files of a job's checkpoint. */
void set_found_unasked(struct set *set);

/* Whether it is the first of its own --join, and waits still. */
bool set_is_first_sponsor(const struct set *set);

/* Takes a charter that another shard has sent. `invited_at` is where that one sought a missing
 * member, or NULL. Returns -1 if it is of another set that claims this shard. */
int set_consider(struct set *set, Pb__Charter *charter, const char *invited_at);

/* Asks for a set_advance(). */
void set_stir(const struct set *set);
void set_note_death(struct set *set); /* the same, and the next vote does not wait */

/* Moves what this member wants, and counts the votes. Returns whether the charter has changed. */
bool set_advance(struct set *set);
void set_tick(struct set *set, uint64_t awake_ms);

/* As shard_pulse(). */
void set_pulse(struct set *set);

/* What the operator asks. After a signal a shard is expected back, and may be the last. */
int set_drain(struct set *set, bool signalled, struct error *error);
int set_forsake(struct set *set, const char *address, struct error *error);

/* It stays, unless it has had a signal. */
void set_fail_drain(struct set *set, const char *reason);

/* As it begins to close its jobs, and when it has. */
void set_note_exit(struct set *set);
void set_say_farewell(struct set *set);
