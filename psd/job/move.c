#include "psd/job/move.h"

static uint64_t now_ms(const struct move *move)
{
    return move->roster->env->clock->now_ms;
}

void move_clear(struct move *move)
{
    *move = (struct move){move->roster, move->feeds, .next_id = move->next_id};
}

void move_follow(struct move *move)
{
    const struct generation *generation = move->roster->generation;
    const Pb__Charter *route = generation->env->route;
    uint64_t next_id = route ? route->jobs[0]->next_id : 0;
    if (next_id == move->next_id)
        return;
    feeds_end(move->feeds, FEED_BUILD);
    if (move->halt.job)
        lanes_halt(generation->lanes, NULL);
    move_clear(move);
    if (move->roster->queue)
        queue_halt(move->roster->queue, false, now_ms(move));
    move->next_id = next_id;
    if (next_id && generation->phase == PB__PHASE__READY)
        feeds_open(move->feeds, FEED_BUILD, false);
}

void move_halt_queue(struct move *move)
{
    move->halting = true;
    queue_halt(move->roster->queue, true, now_ms(move));
}

void move_note_halt(struct move *move, struct point halt)
{
    if (move->halt.job || move->stage == PB__PROGRESS__STAGE__HOLDS)
        return;
    move->halt = halt;
    lanes_halt(move->roster->generation->lanes, &halt);
}

void move_advance(struct move *move, bool busy)
{
    const struct generation *generation = move->roster->generation;
    if (!move->next_id || generation->phase != PB__PHASE__READY || generation->awaits_workers)
        return;
    if (move->stage == PB__PROGRESS__STAGE__HOLDS && feeds_are_level(move->feeds, NULL))
        move->stage = PB__PROGRESS__STAGE__READY;
    if (move->halting && !move->halt.job && queue_comes_to_rest(move->roster->queue))
        move_note_halt(move, roster_next_point(move->roster));
    if (move->stage == PB__PROGRESS__STAGE__READY && move->halt.job && !busy &&
        feeds_are_level(move->feeds, &move->halt.step))
        move->stage = PB__PROGRESS__STAGE__STILL;
}
