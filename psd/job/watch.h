/* How each worker keeps up, and how long the job's steps take. Lanes see most of that. The token
 * queue sees the rest: all of it in async mode, and the waits of a deterministic job. */
#ifndef PSD_JOB_WATCH_H
#define PSD_JOB_WATCH_H

#include "psd/job/roster.h"

#define STEP_BUCKETS 17

/* The upper bounds of all buckets but the last, which has none. */
extern const uint32_t step_bucket_ms[STEP_BUCKETS - 1];

/* Of one worker. Starts as zeros. */
struct watch {
    bool mapped, awaited;
    uint64_t step, awaited_step, awaited_ms;
    uint64_t late, rejected;
    uint64_t counted_samples;
    double samples_per_second;
    struct worker_counts counts; /* as of the last watches_update() */
    struct traffic lanes_sum;    /* during that */
    uint64_t token_ns;           /* async: when it got the token that it holds, or 0 */
    struct delays delays;
    struct arrival held_for;
};

struct watches {
    struct roster *roster;

    /* Since the shard started. Steps go by their duration, and only shard 0 has them. */
    uint64_t steps[STEP_BUCKETS], step_ns;
    uint64_t all_late, all_rejected; /* of workers that have gone */

    struct generation_watch {
        uint64_t late, rejected;     /* the same */
        struct arrival last_asks[2]; /* sync: by the step's parity */
        uint64_t opened_ns;          /* sync: when the newest step was given out, or 0 */
        uint64_t charged_ns;         /* the queue's waits are counted until then */
    } now;
};

void watches_clear(struct watches *watches);

/* Asks the lanes. `elapsed_ms` is 0 between ticks. */
void watches_update(struct watches *watches, uint64_t elapsed_ms);

/* Takes one lane's report on the watch's worker. */
void watch_merge(void *watch, const struct peer_report *peer);
void watch_note_rejected(struct watch *watch);

/* Each comes before the queue hears of the event. */
void watches_note_opening(struct watches *watches);
void watches_note_ask(struct watches *watches, struct worker *worker, uint64_t own_ns, bool again);
void watches_note_going(struct watches *watches, struct worker *worker);

/* It gets a token, or hears that there is none. Returns `room` filled in, or NULL. */
Pb__Delays *watches_note_answer(struct watches *watches, struct worker *worker, bool last,
                                Pb__Delays *room);

#endif
