/* The token queue of shard 0: it fixes each step's roster, and gives out steps and slices of the
 * data stream. It does no I/O, and calls its hooks from within its own functions. */
#pragma once

#include <stdbool.h>

#include "proto/bounds.h"
#include "proto/psd.pb-c.h"

#define NO_STEP UINT64_MAX
#define MAX_SPARES 1024

/* A token that is set aside for a member. */
struct ticket {
    Pb__Token token;
    bool valid, issued;
};

/* The caller fills the first group, and keeps the member in place until queue_remove(). */
struct member {
    uint32_t id;
    uint32_t place; /* as in Enlist */
    uint64_t samples;
    uint32_t quorum;          /* a job without a roster waits for this many members, */
    uint64_t quorum_until_ms; /* until then, unless 0 */

    uint32_t rank;       /* among the members */
    uint64_t first_step; /* NO_STEP until it is on a roster */
    uint64_t next_step;  /* sync: the first that it has not been given */
    uint64_t clock;      /* async: how many tokens it has used */
    uint64_t issued_samples;
    bool asking, flushed, held;
    struct ticket tickets[2]; /* sync: by the step's parity. Async: in hand, and ahead */
};

struct slice {
    uint64_t first, count;
};

struct queue_hooks {
    void (*opening)(void *context); /* queue->next_step is about to be given out */
    void (*token)(void *context, struct member *member, const Pb__Token *token);
    void (*last)(void *context, struct member *member);
};

/* The members that a job had before it moved, for whom its first step waits. */
struct expected {
    uint32_t count, last_id;
    uint64_t until_ms;
};

struct queue {
    struct expected expected;
    const Pb__Job *spec;
    const struct queue_hooks *hooks;
    void *context;

    struct member *members[MAX_WORKERS]; /* by rank */
    uint32_t member_count;
    uint64_t batch_sum;
    uint32_t rostered; /* members that have a first step */
    uint64_t roster_version;

    uint64_t next_step, position;
    uint32_t holders; /* sync: tickets of the newest step that were not handed back */
    bool held_back;   /* the next step, until all have been given the newest */
    bool stopped;     /* no more steps, whatever the job's length */
    bool over;        /* somebody has been told so */
    bool halted;      /* for a move: no step begins, and nobody is told of an end */
    bool rests;       /* and all have come that far */
    uint64_t changes; /* of what a copy must know */

    /* Handed back unused, and given out again first. Beyond MAX_SPARES they are lost. */
    struct slice spare_slices[MAX_SPARES];
    uint64_t spare_steps[MAX_SPARES]; /* async */
    uint32_t spare_slice_count, spare_step_count;
};

void queue_init(struct queue *queue, const Pb__Job *spec, uint64_t step, uint64_t position,
                const struct queue_hooks *hooks, void *context);

/* There must be fewer than MAX_WORKERS members. */
void queue_add(struct queue *queue, struct member *member, uint64_t now_ms);

/* The member has used its token, or has had none. In sync mode it has also seen every value of that
 * token's step, so nobody gets more than a step ahead of the slowest chunk. Asking again before the
 * answer only updates `flushed`. */
void queue_ask(struct queue *queue, struct member *member, bool flushed, uint64_t now_ms);

/* `used` is 1 + the step of the last token that the member used, 0 for none, or NO_STEP if that is
 * unknown. The others' slices are given out again. A step that nobody used never happened. */
void queue_remove(struct queue *queue, struct member *member, uint64_t used, uint64_t now_ms);

/* Answers whoever can be answered. Needed only as time passes. */
void queue_advance(struct queue *queue, uint64_t now_ms);

/* No more steps begin. After the second, nothing is handed back either. */
void queue_stop(struct queue *queue, uint64_t now_ms);
void queue_end(struct queue *queue);
void queue_expect(struct queue *queue, struct expected expected);

/* A halt begins once all that was handed back has been given out again. The second says whether the
 * members then only wait. */
void queue_halt(struct queue *queue, bool halted, uint64_t now_ms);
bool queue_comes_to_rest(struct queue *queue);

/* A new queue goes on from a copy's state, which has passed queue_copy_check(), and then gets its
 * members back by their ranks. `received` is as in Attach. */
void queue_restore(struct queue *queue, const Pb__Queue *state, uint64_t unheard_rosters);
void queue_restore_member(struct queue *queue, struct member *member, const Pb__QueueMember *state,
                          uint64_t received);

/* How many more members the first step is held for. */
uint32_t queue_missing(const struct queue *queue, uint64_t now_ms);

/* How far a member has come, and the furthest that any has or could have. */
static inline uint64_t queue_progress(const struct queue *queue, const struct member *member)
{
    return queue->spec->async ? member->clock : member->next_step;
}

uint64_t queue_furthest(const struct queue *queue);

/* Async: calls `visit` for each member on whom the answers to those who ask depend. */
void queue_visit_awaited(const struct queue *queue, void (*visit)(struct member *, void *context),
                         void *context);

/* Calls `visit` for each member that holds up another at this moment. In sync mode that is one that
 * has not asked for the step that another has, whether or not the job has backups. */
void queue_visit_laggards(const struct queue *queue, void (*visit)(struct member *, void *context),
                          void *context);
