/* A lane owns some of a shard's chunks and one data connection to each worker. It adds gradients,
 * applies the optimizer and answers with values. It does no I/O, and takes no lock but that of a
 * trace's ring: every function here runs on the lane's own thread. */
#pragma once

#include "proto/base/log.h"
#include "proto/call.h"
#include "proto/channel.h"
#include "proto/tensors.h"
#include "psd/lane/feed_plan.h"

struct lane;
struct mirror;
struct trace_ring;

struct lane_config {
    struct tensors *live; /* the lane touches only its own chunks, and starts at their step */
    struct shelf *shelf;  /* its rows, if the job has tables */
    uint32_t index, lane_count;
    struct mirror *mirror; /* unless NULL, the lane takes it, and goes on where that is */
    bool takes_over;       /* nothing changes until lane_go_on() */
    bool parks;            /* a worker whose connection is lost has a while to bring another */
    const struct log *log;
    uint64_t (*now_ns)(void), (*thread_cpu_ns)(void);

    /* Asks for a call of lane_find_loss(), lane_copy_some() and lane_snapshot_state(). */
    void (*wake)(void *context);
    void *context;
};

struct lane *lane_create(const struct lane_config *config);

/* Closes its connections. Steps that are open stay undone. */
void lane_destroy(struct lane *lane);

/* Takes over the worker's connection, or closes it and returns false when out of memory. It
 * replaces one that the worker has. Without a channel, the worker is parked. */
bool lane_attach(struct lane *lane, uint32_t worker, const char *name, struct seat seat,
                 struct channel *channel);

/* The worker abstains from now on. Its gradients that arrived whole still count. Its record gets
 * the final counts, if it was here. It is told `farewell`, and its fellow ranks `how` it went.
 * Either may be NULL. */
void lane_detach(struct lane *lane, Pb__WorkerReport *record, const char *farewell,
                 const char *how);

void lane_go_on(struct lane *lane);

/* As in feed.h. With a step, a lane is level only if all its chunks are, as of that one. */
bool lane_add_feed(struct lane *lane, const struct feed_plan *plan, struct feed **feed,
                   uint8_t *sections);
void lane_end_feeds(struct lane *lane, enum feed_role role);
void lane_find_feed_loss(const struct lane *lane, enum feed_role role, struct error *reason);
bool lane_is_level(const struct lane *lane, const uint64_t *step);

/* No step begins from this one on, unless it is NULL. The lane wakes its job as it comes to rest.
 */
void lane_halt(struct lane *lane, const struct point *halt);

/* As in meetings.h. */
void lane_tell_discord(struct lane *lane, uint64_t world, const char *reason);

/* Returns a worker whose connection was lost, and why, until that one is detached; or 0. */
uint32_t lane_find_loss(const struct lane *lane, struct error *reason);

/* Speaks on each idle connection, and loses those that have been silent for `limit_ms`. */
void lane_tick(struct lane *lane, uint64_t awake_ms, uint64_t limit_ms);

void lane_set_roster(struct lane *lane, const Pb__Roster *roster);

/* In sync mode takes every step before the point as begun. Keeps each chunk as it is on reaching
 * the point: in `copy` or, if that borrows the live tensors, by taking no later gradient. This
 * replaces an earlier barrier. With `copy` NULL nothing is kept. */
void lane_barrier(struct lane *lane, uint64_t serial, struct point point, struct tensors *copy);

/* Right after lane_barrier() with a copy: `cut` is called once, on the lane's thread, at the moment
 * when its shelf is as the barrier wants it, which may be at once. Another barrier cancels that. */
void lane_cut_rows(struct lane *lane, void (*cut)(void *context, uint32_t lane), void *context);

/* A chunk that is already at the point is copied before it changes, or by this, a few at a time. */
void lane_copy_some(struct lane *lane);

/* While it is sealed no chunk changes, and whoever pushes waits. */
void lane_seal(struct lane *lane, bool sealed);

/* The lane adds what it does to `ring`, until that is NULL. */
void lane_trace(struct lane *lane, struct trace_ring *ring);

enum snapshot_state {
    SNAPSHOT_WHOLE,
    SNAPSHOT_PENDING,
    SNAPSHOT_MISSED, /* a chunk was already past the step */
};

enum snapshot_state lane_snapshot_state(const struct lane *lane);

/* Raises the point's step and position to the furthest that any worker has reached. */
void lane_progress(const struct lane *lane, struct point *point);

/* Enters what it has seen of each of these workers in its record. */
void lane_report(struct lane *lane, Pb__WorkerReport *const *records, uint32_t count);
