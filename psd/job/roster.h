/* The workers of one generation and, on shard 0, its token queue. */
#pragma once

#include "psd/job/generation.h"
#include "psd/job/queue.h"
#include "psd/job/sessions.h"

struct watch;

struct worker {
    struct session *session;
    struct watch *watch;
    uint32_t id;
    struct seat seat;
    bool observer, stores, enlisted;
    bool bereft;           /* it has seen another rank of its world go */
    const char *expulsion; /* why, while that is being told */
    uint64_t linked_lanes; /* a bit each */
    struct member member;
    uint64_t received; /* as in Attach */
    struct answer {
        enum {
            ANSWER_NONE,
            ANSWER_TOKEN,
            ANSWER_LAST
        } kind;
        Pb__Token token;
        uint64_t changes; /* of the queue, when it gave that */
    } answer;             /* which waits for the queue's copy. workers.c writes this */
    struct slice_reader {
        bool reads;
        uint64_t cursor;
    } reader; /* slices.c writes this */
};

struct roster {
    const struct job_env *env;
    struct generation *generation;
    uint64_t all_joins, all_evictions; /* since the shard started */

    struct worker **workers; /* by id */
    uint32_t count, room;
    uint32_t trainers;   /* those that are no observers */
    struct queue *queue; /* on shard 0, while the generation runs */
    uint32_t last_id;
    uint64_t version; /* that the lanes have */
    uint64_t evictions;
    bool left_in_order; /* the last trainer to go said so */
    uint64_t left_ms;

    uint32_t kept_ids;      /* after a move, so many may be asked for again, */
    uint32_t returning;     /* and so many workers are expected, */
    uint64_t open_since_ms; /* whom no silent shard has kept away since then */
    Pb__Roster *aside;      /* in a take-over, the newest that a worker has brought */
};

/* Returns false when out of memory. */
bool roster_start_queue(struct roster *roster, const struct queue_hooks *hooks, void *context);

/* Before the workers of a generation that has stopped are removed, and after. */
void roster_drop_queue(struct roster *roster);
void roster_clear(struct roster *roster);

/* The generation is the first of this placement, whose workers were in the one before. */
void roster_expect(struct roster *roster, const Pb__Placement *placement);
bool roster_awaits_return(const struct roster *roster);

/* On shard 0, for a worker that asks for `wish`, or 0. Its last connection may still have that id.
 * Whoever began the generation gets 1, which it may be using already, and nobody else does. */
uint32_t roster_choose_id(const struct roster *roster, const struct session *session,
                          uint32_t wish);

/* As the queue_ functions. `last_id` is the highest that any part has seen. */
void roster_restore_queue(struct roster *roster, const Pb__Queue *state, uint64_t unheard_rosters,
                          uint32_t last_id);
void roster_restore_member(struct roster *roster, struct worker *worker,
                           const Pb__QueueMember *state);

/* There is no such id yet. NULL when out of memory. */
struct worker *roster_add(struct roster *roster, struct session *session, uint32_t id,
                          const Pb__Attach *attach, struct watch *watch);
struct worker *roster_find(const struct roster *roster, uint32_t id);

/* Gives the connection to that lane. False when out of memory or descriptors. */
bool roster_link(struct roster *roster, struct worker *worker, uint32_t lane,
                 struct channel *channel);
void roster_enlist(struct roster *roster, struct worker *worker, const Pb__Enlist *enlist);
void roster_blame(struct worker *worker, const char *expulsion);

/* Frees the worker. `used` is as for queue_remove(). */
void roster_remove(struct roster *roster, struct worker *worker, uint64_t used);
void roster_count_eviction(struct roster *roster);

/* Shard 0 sends its Roster, unless the session has it. The others take that. */
void roster_send(struct roster *roster, struct session *session);
void roster_take(struct roster *roster, const Pb__Roster *news);

/* For when not all of its workers are on the lanes yet. The first is false when out of memory. */
bool roster_set_aside(struct roster *roster, const Pb__Roster *news);
void roster_take_aside(struct roster *roster);

/* Where the step that shard 0 gives out next begins. */
struct point roster_next_point(const struct roster *roster);

/* The furthest step that has begun, as this shard knows. */
struct point roster_furthest_point(const struct roster *roster);

static inline struct worker *worker_of(struct member *member)
{
    return CONTAINER_OF(member, struct worker, member);
}
