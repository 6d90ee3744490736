/* What the chief knows of a job, what follows from each failure, and the way from state to
 * state. chief.c brings the events. */
#pragma once

#include "psd/psrun/census.h"
#include "psd/psrun/outcome.h"
#include "psd/psrun/place.h"
#include "psd/psrun/roll.h"

enum chief_state {
    CHIEF_GATHERING,
    CHIEF_PREPARING, /* the shards start */
    CHIEF_RUNNING,
    CHIEF_STOPPING, /* the workers have been told to stop */
    CHIEF_SAVING,
    CHIEF_STORING, /* the shards stay until the values are somewhere else too */
    CHIEF_ENDING,  /* the shards have been told to stop */
    CHIEF_OVER,
};

struct chief {
    /* Set by the owner. */
    struct listener listener; /* only its net */
    const struct settings *settings;
    struct place *place;

    struct deal deal;
    struct caller *callers;
    enum chief_state state;
    uint64_t entered_ms, second_ms, reminded_ms;
    int live_workers, failed_workers;
    bool secrets_differ; /* among the tasks, or one has none */
    bool started;        /* the workers */
    bool broken;         /* it has lost a shard that the others cannot replace */
    bool retired;        /* psctl has stopped the shards */
    bool has_exited[MAX_WORKERS];

    bool will_is_stale;
    uint64_t succeeded_ms; /* unless 0: since then this heir has waited for the other tasks */

    int status;         /* of the first failure */
    struct error cause; /* of that */
    bool fatal, interrupted;

    struct roll roll;    /* follows the jobs while the workers run */
    struct probe lister; /* then asks which need a last checkpoint, */
    json_t *unsaved;     /* and these are their names */
    struct outcome outcome;
    struct census census;
};

/* A connection, and after its hello a task. A task stays on the list when it is lost. */
struct caller {
    struct chief *chief;
    struct caller *next;
    struct channel *channel;
    int task; /* -1 before the hello */
    int heir; /* that it has been told of, or -1 */
    bool ready, done;
    uint64_t since_ms, heard_ms;
};

struct caller *course_find_task(const struct chief *chief, int task);

/* The first task from `caller` on that can still be told something. */
struct caller *course_reachable(struct caller *caller);

#define EACH_TASK(caller, chief)                                                                   \
    for (struct caller * (caller) = course_reachable((chief)->callers); (caller);                  \
         (caller) = course_reachable((caller)->next))

void course_enter(struct chief *chief, enum chief_state state);

/* Later failures mostly follow from the first, so that one gives the status. */
void course_note_failure(struct chief *chief, int status, const char *cause);

/* `number` is the signal for the workers, or 0 if the scheduler has sent one to all processes. */
void course_stop(struct chief *chief, int status, int number, const char *cause);

void course_worker_ended(struct chief *chief, int rank, int status, const char *how);

/* Stops a job whose shards can store nothing more. */
void course_break_off(struct chief *chief, int status, const char *cause);

/* Some are newly marked in the deal. Fixed ranks have no copies. */
void course_lose_shards(struct chief *chief, int status, const char *cause);

/* Its children die with it, or else it ends them once it finds itself alone. */
void course_lose_task(struct chief *chief, int task, const char *reason);

void course_begin_roll(struct chief *chief);

/* Default checkpoints are no result that the user has asked for, if every worker is content. */
bool course_needs_values(const struct chief *chief);

void course_end_shards(struct chief *chief);

void course_save_next(struct chief *chief);

/* Whether it is known which tasks and shards are left. */
bool course_is_settled(const struct chief *chief);

/* Runs after every event. */
void course_advance(struct chief *chief);
