/* When shard 0 sets a barrier: for a checkpoint that is due, or because somebody wants one. */
#pragma once

#include "psd/job/barriers.h"
#include "psd/job/partings.h"

#define TERMINATION_MS 10000 /* for a last checkpoint */

struct schedule {
    struct barriers *barriers;
    struct roster *roster;
    const struct partings *partings;

    bool wanted, wanted_persist;
    uint64_t urgent_ms;                      /* when it stops waiting for the next step, or 0 */
    struct point opened;                     /* the newest step that was given out */
    uint64_t checkpoint_step, checkpoint_ms; /* of the last that was begun */
    bool owed; /* the job has moved since, so other members are to have one. It outlasts a
                  generation */
};

/* As a generation begins to run. */
void schedule_start(struct schedule *schedule, bool needs_checkpoint);

void schedule_note_move(struct schedule *schedule);

/* The queue is about to give out a new step. */
void schedule_at_opening(struct schedule *schedule);

/* Due as time passes, and when a barrier or a worker has gone. */
void schedule_advance(struct schedule *schedule);

/* Another shard asks shard 0, through whoever carries its news. */
void schedule_want(struct schedule *schedule, bool persist, bool urgent);

/* On shard 0, sends the Roster and the Barrier that the session has not had. */
void schedule_send_news(struct schedule *schedule, struct session *session);

/* psctl carries the news of this generation from now on. */
void schedule_subscribe(struct schedule *schedule, struct session *session);
