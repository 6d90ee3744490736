/* The inside of a shard, shared by:
 *   shard.c      connections and time
 *   lifecycle.c  starting, restoring and ending a job
 *   workers.c    attaching, tokens, leaving and eviction
 *   overdue.c    finding workers that hang
 *   snapshots.c  barriers and checkpoints
 *   fetches.c    sending snapshots and files
 *   custody.c    whether an ended job is stored
 *   ending.c     letting go of it, and the end of the process
 *   lanes.c      calls into the lanes' threads
 *   timing.c     the times that the token queue sees
 *   report.c     who is awaited, and status */
#ifndef PSD_CORE_SHARD_STATE_H
#define PSD_CORE_SHARD_STATE_H

#include <inttypes.h>

#include "proto/piece.h"
#include "psd/job/queue.h"
#include "psd/lane/lane.h"
#include "psd/lane/trace_ring.h"
#include "psd/lane/waits.h"
#include "psd/store/catalog.h"

#define REMEMBERED_ENDS 16
#define TERMINATION_MS 10000
#define OWN_SERIAL (FINAL_SERIAL - 1) /* of the barrier that a shard gives itself as it exits */

enum snapshot_kind {
    SNAPSHOT_COPY,
    SNAPSHOT_IN_PLACE, /* the live tensors, which stands still meanwhile */
    SNAPSHOT_OF_FILE,
};

/* Tensors that a save and several fetches may hold at once. */
struct snapshot {
    struct shard *shard;
    struct tensors *tensors;
    enum snapshot_kind kind;
    bool sealed;
    unsigned holders;
    struct barrier barrier;
    struct snapshot *next_saving;
};

/* A control connection. */
struct session {
    struct shard *shard;
    struct channel *channel;
    struct session *next;
    enum {
        SESSION_NEW,
        SESSION_OPEN,
        SESSION_ATTACHED, /* a worker of the job */
        SESSION_LEFT,     /* it was one, and waits for the last checkpoint at most */
    } state;
    char name[WORKER_NAME_BYTES];
    uint64_t silent_ms;
    uint64_t seen_changes;     /* shard->changes at its last State */
    uint64_t claim;            /* its place in the line for the lead, or 0 */
    uint64_t subscribed_stamp; /* psctl carries the news of that generation, like a worker */

    uint32_t worker;
    bool has_seat; /* room for its data connections */
    bool observer, enlisted;
    bool stores, done, overdue;
    const char *expulsion; /* why, during workers_expel() */
    bool follows;          /* see Status */
    uint64_t linked_lanes; /* a bit each */
    struct member member;
    uint64_t roster_sent, barrier_sent;

    struct fetch {
        bool wants_snapshot, with_state;
        struct snapshot *source;
        uint32_t next_chunk;
        struct gather gather;
    } fetch;

    struct watch {
        bool mapped, awaited;
        uint64_t step, awaited_step, awaited_ms;
        uint64_t late, rejected;
        uint64_t counted_samples;
        double samples_per_second;
        struct worker_counts counts; /* as of the last report_watch() */
        struct traffic lanes_sum;    /* during that */
        uint64_t token_ns;           /* async: when it got the token that it holds, or 0 */
        struct delays delays;
        struct arrival held_for;
    } watch;

    bool reads_trace_ring;
    uint64_t trace_ring_cursors[MAX_LANES];
};

/* What a shard holds for one generation of a job, and starts as zeros. */
struct generation {
    uint64_t stamp;
    uint64_t began_ms;
    struct point start;
    struct point restored;      /* the checkpoint that it starts from, if any */
    struct packed_spec pending; /* while that is being read */
    struct session *seeder;
    uint32_t seeded_chunks;

    uint32_t last_worker_id;
    uint64_t roster_version;
    struct point reached; /* by those who left, and at the end */
    bool left_in_order;   /* the last worker to go said so */
    uint64_t left_ms;
    uint64_t late, rejected, evictions;
    struct arrival last_asks[2]; /* sync: by the step's parity */
    uint64_t deserted_ms;        /* since the last worker vanished */

    struct barrier barrier; /* the newest */
    bool barrier_open;      /* not yet Settled */
    bool barrier_repeats;   /* its file may be part of an earlier checkpoint of the same step */
    bool barrier_done;      /* here, with `failure` unless that is empty */
    struct error failure;
    uint64_t barrier_done_ms;
    struct snapshot *snapshot; /* that the lanes are filling */
    bool wanted, wanted_persist;
    uint64_t urgent_ms;                      /* when it stops waiting for the next step, or 0 */
    struct point opened;                     /* the newest step that was given out */
    uint64_t checkpoint_step, checkpoint_ms; /* of the last that was ordered */
    uint64_t whole_ns;                       /* when the newest became whole, or this began */

    struct custody {
        bool promised;        /* a worker is to store the final values */
        bool stored;          /* it has, or psctl */
        bool partial, failed; /* the last checkpoint, as it was Settled */
    } custody;
    bool exit_failed; /* for want of a last file */

    struct standstill {
        bool stepping;
        uint64_t step, step_ms; /* the queue's next, and for how long it has been */
        uint64_t usual_ms;
        uint64_t held_ms; /* by some workers, while others wait */
    } standstill;

    uint64_t opened_ns;  /* sync: when the newest step was given out, or 0 */
    uint64_t charged_ns; /* the queue's waits are counted until then */
};

struct shard {
    struct shard_config config;
    const struct log *log;
    uint64_t now_ms, born_ms;

    struct session *sessions; /* newest first */
    uint32_t connection_count, seats;
    uint32_t worker_count; /* attached, and no observers */
    struct session *leader;
    uint64_t claims;
    uint64_t changes;        /* rises with every Reset and Attach, so that a stale Reset is seen */
    uint64_t quiet_until_ms; /* before the next reminder */
    uint64_t refusals_quiet_until_ms;
    uint32_t strangers; /* closed in this tick */

    Pb__Phase phase;
    struct tensors *live;
    uint16_t *narrowed;
    uint64_t job_bytes, copy_bytes; /* of memory: for the job, and for snapshots beside it */
    uint32_t seals, read_files;     /* snapshots of those two kinds */
    struct lane *lanes[MAX_LANES];
    struct trace_ring *rings[MAX_LANES];
    struct generation job;
    struct queue queue; /* on shard 0 */
    struct point ended[REMEMBERED_ENDS];

    struct catalog catalog;
    struct snapshot *saving;
    bool loading;
    struct part loading_part;
    struct session *loader;
    struct error read_failure;       /* of the last load, if that may pass */
    struct error checkpoint_failure; /* of the newest, or empty */
    struct shard_counts counts;      /* without what the lanes and attached workers hold */

    bool had_workers, stop_requested, stops_alone, exited;
    uint64_t stop_idle_ms; /* with no worker */
    struct termination {
        bool begun, signalled, saved, tried_alone;
        int status;
        uint64_t deadline_ms;
        uint64_t old_serial; /* of the newest barrier before it, whose checkpoint will not do */
    } termination;
};

static inline bool shard_runs(const struct shard *shard)
{
    return shard->phase == PB__PHASE__READY || shard->phase == PB__PHASE__ENDED;
}

static inline bool shard_has_queue(const struct shard *shard)
{
    return shard->config.index == 0 && shard_runs(shard);
}

static inline bool shard_is_busy(const struct shard *shard)
{
    return shard->saving || shard->loading || shard->seals > 0 || shard->read_files > 0;
}

static inline struct part shard_part(const struct shard *shard, struct point point)
{
    return part_at(point, shard->config.index, shard->config.count);
}

/* Where the step that shard 0 gives out next begins. */
static inline struct point shard_queue_point(const struct shard *shard)
{
    struct point point = shard->job.start;
    point.step = shard->queue.next_step;
    point.position = shard->queue.position;
    return point;
}

static inline bool session_carries_news(const struct session *session)
{
    return shard_runs(session->shard) && (session->state >= SESSION_ATTACHED ||
                                          session->subscribed_stamp == session->shard->job.stamp);
}

/* shard.c */
void session_drop(struct session *session, bool permanent, const char *reason);
void shard_broadcast(struct shard *shard, const ProtobufCMessage *message);

/* How many workers its connections suffice for. The second words the refusal of one more. */
uint32_t shard_seats(const struct shard *shard);
void shard_describe_seats(const struct shard *shard, struct error *text);

/* lifecycle.c */
int lifecycle_receive(struct session *session, const struct frame *frame, struct error *error);
void lifecycle_release_lead(struct session *session);
void lifecycle_restored(struct shard *shard, struct tensors *tensors, struct session *leader);
void lifecycle_saved_initial(struct shard *shard);
void lifecycle_end(struct shard *shard, struct point point);
void lifecycle_free(struct shard *shard);

/* The furthest step that has begun, as this shard knows. */
struct point lifecycle_point(struct shard *shard);

/* workers.c */
int workers_receive(struct session *session, const struct frame *frame, struct error *error);
void workers_start_queue(struct shard *shard);
struct session *workers_find(const struct shard *shard, uint32_t worker);

/* Takes a worker out of the job. With a reason, logs that and tells the others. Its session stays.
 */
void workers_evict(struct session *session, const char *reason);

/* The same, and ends its session. */
void workers_expel(struct session *session, const char *reason);

/* Sends the Roster and Barrier that the session has not had. */
void workers_send_news(struct session *session);

/* overdue.c */
void overdue_tick(struct shard *shard, uint64_t awake_ms);

/* snapshots.c */
void snapshots_receive(struct session *session, const struct frame *frame);
void snapshots_begin(struct shard *shard, struct barrier barrier);
void snapshots_want(struct shard *shard, bool persist, bool urgent);
void snapshots_at_opening(struct shard *shard);
void snapshots_poll(struct shard *shard);
void snapshots_tick(struct shard *shard);
void snapshots_saved(struct shard *shard, const struct tensors *tensors, const char *failure);
void snapshots_cancel(struct shard *shard);
void snapshots_send_barrier(struct session *session);
void snapshots_send_saved(struct session *session);

/* Writes the values that a job begins with, and then calls lifecycle_saved_initial(). */
bool snapshots_save_initial(struct shard *shard);

/* psctl carries the news of this generation from now on. */
void snapshots_subscribe(struct session *session);

/* Both return NULL when out of memory. The first takes the tensors, which may be NULL. */
struct snapshot *snapshot_of(struct shard *shard, struct tensors *tensors, enum snapshot_kind kind);
struct snapshot *snapshot_in_place(struct shard *shard, struct part part);

/* One that is in place is whole, and no value changes until it is released. */
void snapshot_seal(struct snapshot *snapshot);
void snapshot_release(struct snapshot *snapshot);

/* fetches.c */
int fetches_receive(struct session *session, const struct frame *frame, struct error *error);
bool fetches_await_snapshot(const struct shard *shard);
void fetches_answer(struct shard *shard, struct snapshot *snapshot, const char *failure);
void fetches_load(struct session *session, struct part wanted);
void fetches_loaded(struct shard *shard, struct session *fetcher, struct tensors *tensors,
                    const char *failure);
bool fetches_send_piece(struct session *session); /* returns whether that ended the fetch */

/* custody.c */
bool custody_holds(const struct shard *shard);
void custody_let_go(struct shard *shard);
void custody_note_leave(struct session *leaver, bool stored);
void custody_note_settled(struct shard *shard, const Pb__Settled *settled);
void custody_note_stored(struct shard *shard, struct point point);
void custody_retry(struct shard *shard); /* the last file, if it failed */
void custody_tick(struct shard *shard);
void custody_describe(const struct shard *shard, struct error *text);

/* ending.c */
void ending_settle(struct shard *shard); /* after every event */
void ending_tick(struct shard *shard, uint64_t awake_ms);
void ending_request_stop(struct session *session, const Pb__Stop *stop);
void ending_drop_sessions(struct shard *shard);

/* Whether nothing is left to wait for but that the job's values be stored. */
bool ending_is_held_up(const struct shard *shard);

/* lanes.c */
bool lanes_start(struct shard *shard);
void lanes_stop(struct shard *shard);
bool lanes_attach(struct shard *shard, uint32_t lane, const struct session *worker,
                  struct channel *channel);
void lanes_detach(struct session *session);
uint32_t lanes_take_loss(struct shard *shard, struct error *reason);
void lanes_set_roster(struct shard *shard, const Pb__Roster *roster);
void lanes_barrier(struct shard *shard, const struct barrier *barrier, struct tensors *copy);
enum snapshot_state lanes_snapshot_state(struct shard *shard);
void lanes_seal(struct shard *shard);

/* Unmapping a large one takes long. */
void lanes_destroy_tensors(struct shard *shard, struct tensors *tensors);

void lanes_progress(struct shard *shard, struct point *point);
void lanes_add_traffic(struct shard *shard, struct traffic *sum);
void lanes_visit(struct shard *shard, void (*visit)(struct lane *, void *context), void *context);
void lanes_report(struct shard *shard, void (*report)(void *, const struct peer_report *),
                  void *context);

void lanes_trace(struct shard *shard, bool on);
void slices_answer(struct session *session, const Pb__Heartbeat *heartbeat);
void slices_leave(struct session *session);
Pb__Delays *delays_of_session(struct session *session, Pb__Delays *room);
void delays_note_ask(struct session *session, uint64_t own_ns);

/* timing.c */
void timing_opening(struct shard *shard);
void timing_token(struct session *session);
void timing_ask(struct session *session);

/* The newest sync step is the last for now. `whole` says whether it ran to its end. */
void timing_pause(struct shard *shard, bool whole);

/* Counts the queue's waits until now. Due before anything changes who waits. */
void timing_catch_up(struct shard *shard);

/* report.c */
void report_merge(struct session *session, const struct peer_report *peer);
void report_watch(struct shard *shard, uint64_t elapsed_ms);
void report_heartbeats(struct shard *shard);
void report_status(struct session *asker);
void report_to_followers(struct shard *shard);

#endif
