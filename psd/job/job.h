/* One named job on one shard, as a state machine without I/O. It outlasts each training run of that
 * name, and knows nothing of the other jobs but the budget that it shares with them. */
#pragma once

#include "psd/job/env.h"
#include "psd/job/heritage.h"

struct job;

/* `owner` is as given to job_create(). */
struct job_hooks {
    /* It has nothing more to do. Calls job_close(). */
    void (*closed)(void *owner, struct job *job, int status, bool stopped);

    /* Answers a Jobs message. False when out of memory. */
    bool (*list)(void *owner, struct channel *channel);

    /* A connection that was no worker's has been lost or closed. */
    void (*dropped)(void *owner, const char *peer, const char *reason);
    /* Takes a Found. */
    int (*found)(void *owner, const struct frame *frame, const char *peer, struct error *error);
    /* Fills in what a Welcome says of the shard's set. `room` lasts until that is sent. */
    void (*introduce)(void *owner, Pb__Welcome *welcome, Pb__Member *room);
};

/* Copies `env` and its name. A ward shares the files of its `home`, which outlives it. NULL when
 * out of memory. */
struct job *job_create(const struct job_env *env, struct job *home, const struct job_hooks *hooks,
                       void *owner);

/* The lanes' threads still run, and no save is under way. */
void job_destroy(struct job *job);

/* To read. */
const struct job_parts *job_parts(const struct job *job);
const char *job_name(const struct job *job);

enum job_use {
    JOB_UNUSED,     /* nothing would be lost without it */
    JOB_REMEMBERED, /* but for its counts, and which runs have ended */
    JOB_KEPT,       /* it has files, or psctl is connected */
    JOB_ACTIVE,     /* it has values, a worker or a file in hand */
};

enum job_use job_use(const struct job *job);

/* Whether it is more than a name that psctl has asked about. */
bool job_is_known(const struct job *job);

/* Each takes over a connection whose first frame this was. The second returns false, and does
 * nothing, if the Link is not for this job. */
void job_admit(struct job *job, struct channel *channel, const Pb__Open *open);
bool job_link(struct job *job, struct channel *channel, const Pb__Link *link);

/* ---- In a set. Whatever its members may have to act on wakes the shard's host. */

/* Takes the charter with only this job, and makes this the part that it names for `self`. Unless
 * the job serves that part already, it has no generation; or has that of the heritage, which it
 * takes. */
void job_take_post(struct job *job, Pb__Charter *route, uint32_t part,
                   const struct heritage *heritage);

/* Takes a later charter that leaves it its post. */
void job_follow(struct job *job, Pb__Charter *route);

/* Frees its values, and ends its connections for `reason`, after telling them of `route` unless
 * that is NULL. False, and nothing happens, while the disk has its tensors. */
bool job_leave_post(struct job *job, const Pb__Charter *route, const char *reason);

/* After that, on a shard whose set is gone: the part that its --shard names. */
void job_take_own_post(struct job *job);

/* A ward looks at the workers of its home. */
void job_watch_home(struct job *job);

/* As in move.h. The first does nothing while a checkpoint is under way. */
void job_halt(struct job *job);
void job_note_halt(struct job *job, struct point halt);

/* Whether a move could keep all that it has. */
bool job_can_move(const struct job *job);

/* While a shard is silent, workers cannot come back from a move, so the next waits longer. */
void job_note_outage(struct job *job);

/* These are the shard_ functions of the same name. */
void job_tick(struct job *job, uint64_t elapsed_ms, uint64_t awake_ms);
void job_pulse(struct job *job);
void job_poll(struct job *job);
void job_found(struct job *job, struct part part, const void *spec, size_t size);
void job_forget(struct job *job, uint64_t id);
void job_saved(struct job *job, const char *failure);
void job_loaded(struct job *job, struct tensors *tensors, const char *failure, bool lasting);
void job_read_rows(struct job *job, struct row_reading *reading, const char *failure, bool lasting);
void job_terminate(struct job *job);
bool job_report(struct job *job, bool with_workers, struct byte_queue *out);

/* Frees its values if no worker has come to use them, and they can be had again. */
void job_yield_memory(struct job *job, const uint64_t *unless_held);

/* Frees its values and ends its connections. Unless the shard `exits`, it is as new afterwards. */
void job_close(struct job *job, bool exits);
