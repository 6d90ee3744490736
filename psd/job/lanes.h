/* A job's lanes, as its own thread sees them. Each call crosses to the lanes' threads and waits
 * there. None is on the hot path. */
#pragma once

#include "psd/job/env.h"
#include "psd/job/heritage.h"
#include "psd/lane/lane.h"

struct lanes {
    const struct job_env *env;
    uint32_t count; /* that run */
    struct lane *each[MAX_LANES];
    _Atomic bool woken;
};

/* For lane_cut_rows(), unless `context` is NULL. */
struct cutter {
    void (*cut)(void *context, uint32_t lane);
    void *context;
};

/* `shelves` is NULL for a job without tables. Takes the mirrors of `heritage`, which may be NULL.
 */
bool lanes_start(struct lanes *lanes, struct tensors *live, const struct shelves *shelves,
                 const struct heritage *heritage);
void lanes_stop(struct lanes *lanes);

/* Whether a lane has asked for attention since the last call. The second asks in their place. */
bool lanes_take_wake(struct lanes *lanes);
void lanes_wake(struct lanes *lanes);

/* These do on every lane what lane.h says of one. */
bool lanes_attach(struct lanes *lanes, uint32_t lane, uint32_t worker, const char *name,
                  struct seat seat, struct channel *channel);
void lanes_detach(struct lanes *lanes, Pb__WorkerReport *record, const char *farewell,
                  const char *how);
bool lanes_park(struct lanes *lanes, uint32_t worker, const char *name);
void lanes_go_on(struct lanes *lanes);
void lanes_halt(struct lanes *lanes, const struct point *halt);
bool lanes_add_feed(struct lanes *lanes, uint32_t lane, const struct feed_plan *plan,
                    struct feed **feed, uint8_t *sections);
bool lanes_connect_feed(struct lanes *lanes, uint32_t lane, struct feed *feed,
                        struct channel *channel);
void lanes_end_feeds(struct lanes *lanes, enum feed_role role);
void lanes_find_feed_loss(struct lanes *lanes, enum feed_role role, struct error *reason);
bool lanes_are_level(struct lanes *lanes, const uint64_t *step);
void lanes_tell_discord(struct lanes *lanes, uint64_t world, const char *reason); /* on one */
uint32_t lanes_find_loss(struct lanes *lanes, struct error *reason);
void lanes_tick(struct lanes *lanes, uint64_t awake_ms);
void lanes_set_roster(struct lanes *lanes, const Pb__Roster *roster);
void lanes_barrier(struct lanes *lanes, uint64_t serial, struct point point, struct tensors *copy,
                   struct cutter cutter);
enum snapshot_state lanes_copy_some(struct lanes *lanes);
void lanes_seal(struct lanes *lanes, bool sealed);
void lanes_progress(struct lanes *lanes, struct point *point);
void lanes_report(struct lanes *lanes, Pb__WorkerReport *const *records, uint32_t count);
void lanes_trace(struct lanes *lanes, struct trace_ring *ring);

/* Unmapping large ones takes too long for the job's thread. They may be NULL. */
void lanes_destroy_tensors(struct lanes *lanes, struct tensors *tensors);
void lanes_destroy_shelves(struct lanes *lanes, struct shelves *shelves);
void lanes_close_cuts(struct lanes *lanes, struct cuts *cuts);
