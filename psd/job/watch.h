/* Keeps each worker's record, and how long the job's steps take. The lanes' ledgers count into a
 * record, and so does one of the token queue's: in async mode and with collectives, where lanes see
 * no steps, and in a deterministic job, where they read a gradient only in its turn and cannot tell
 * who was late. */
#pragma once

#include "psd/job/roster.h"

#define STEP_BUCKETS 17

/* The upper bounds of all buckets but the last, which has none. */
extern const uint32_t step_bucket_ms[STEP_BUCKETS - 1];

/* Of one worker. */
struct watch {
    Pb__WorkerReport record; /* as of the last watches_update() */
    struct account account;
    uint64_t timed_step;      /* 1 + the one that `awaited_ms` is of, or 0 */
    uint64_t counted_samples; /* in `samples_per_second` */
};

struct watches {
    struct roster *roster;
    struct ledger ledger;
    uint64_t opened_ns; /* sync: when the newest step was given out, or 0 */

    /* Since the shard started. Steps go by their duration, and only shard 0 has them. */
    uint64_t steps[STEP_BUCKETS], step_ns;
    Pb__WorkerReport gone;    /* the bytes and dropped steps of all who have gone, */
    Pb__WorkerReport earlier; /* and of those in earlier generations */
};

/* When the token queue has started, and when a generation's last worker has been removed. */
void watches_start(struct watches *watches);
void watches_clear(struct watches *watches);

/* Brings the records up to date. `elapsed_ms` is 0 between ticks. */
void watches_update(struct watches *watches, uint64_t elapsed_ms);

/* The bytes and dropped steps of all workers since the shard started. */
Pb__WorkerReport watches_sum(const struct watches *watches);

/* Each comes before the queue hears of the event. */
void watches_note_coming(struct watches *watches, struct worker *worker);
void watches_note_opening(struct watches *watches);
void watches_note_ask(struct watches *watches, struct worker *worker, uint64_t own_ns);
void watches_note_going(struct watches *watches, struct worker *worker);
void watch_note_rejected(struct watch *watch);

/* It gets a token, or hears that there is none. Returns `room` filled in, or NULL. */
Pb__Delays *watches_note_answer(struct watches *watches, struct worker *worker, bool last,
                                Pb__Delays *room);
