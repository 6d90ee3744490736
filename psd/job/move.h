/* This part's share in moving a job to its next placement:
 *
 *     HOLDS -> READY, when the replicas have all of it -> STILL, when that is as of the halt
 *
 * The token queue halts at the start of a step once all parts are ready, and goes on only if the
 * move is called off. */
#pragma once

#include "psd/job/feeds.h"
#include "psd/job/roster.h"

struct move {
    struct roster *roster;
    struct feeds *feeds;

    uint64_t next_id; /* that it has taken up, whether or not it could */
    Pb__Progress__Stage stage;
    bool halting;
    struct point halt; /* once that is known */
};

/* The job's route may have another next placement. */
void move_follow(struct move *move);

/* As the generation stops. */
void move_clear(struct move *move);

/* On part 0, and on all once its queue rests. */
void move_halt_queue(struct move *move);
void move_note_halt(struct move *move, struct point halt);

/* After every event. `busy` says that the part could not be let go now. */
void move_advance(struct move *move, bool busy);
