#include "psd/lane/slot.h"

#include <inttypes.h>

#define QUIET_STEPS 1000 /* between two warnings of a kind */

bool slots_init(struct slots *slots, const uint64_t *versions, struct point reach)
{
    const struct holdings *holdings = slots->holdings;
    slots->reach = reach;
    slots->at = calloc(holdings->count + 1, sizeof *slots->at);
    for (uint32_t i = 0; slots->at && i < holdings->count; i++) {
        const struct rule *rule = rule_of(holdings->at[i].chunk);
        slots->at[i] = (struct slot){
            .rule = rule,
            .version = !rule      ? NEVER
                       : versions ? min_u64(versions[i], reach.step)
                                  : reach.step,
            .updated = versions && holdings->spec->async && *holdings->at[i].updates > 0,
        };
    }
    return slots->at != NULL;
}

void slots_free(struct slots *slots)
{
    free(slots->at);
}

/* ---- Closing a step */

void slot_before_change(struct slots *slots, uint32_t index)
{
    keeper_before_change(slots->keeper, index);
    peers_evict_readers(slots->peers, index);
}

/* `last` is counted in the sum already, but not kept. It may be NULL. */
static void update(struct slots *slots, uint32_t index, const struct gradient *last)
{
    const struct holdings *holdings = slots->holdings;
    struct closing closing = sum_closing(slots->sums, index, last);
    if (feeder_has_feeds(slots->feeder))
        closing = feeder_keep_sum(slots->feeder, index, &closing);
    slot_before_change(slots, index);
    bool finite = slots->at[index].rule->close(holdings, index, &closing);
    if (index == holdings->anchor)
        row_step_close(slots->rows,
                       holdings->spec->async ? slots->reach.step - 1 : slots->at[index].version,
                       closing.total_weight);
    sum_empty(slots->sums, index);
    slots->at[index].updated = true;
    slots->updates++;
    if (!finite && slots->reach.step >= slots->quiet_overflow_until) {
        slots->quiet_overflow_until = slots->reach.step + QUIET_STEPS;
        log_warning(slots->log,
                    "step %" PRIu64 " would make '%s' overflow, so part of it keeps its value; "
                    "lower the learning rate",
                    slots->reach.step - 1,
                    holdings->spec->variables[holdings->at[index].chunk->variable]->name);
    }
}

/* After an empty step, the next that can hold anything. */
static uint64_t next_version(const struct slots *slots, const struct slot *slot)
{
    uint64_t next = slots->reach.step;
    for (uint32_t i = 0; i < slots->peers->count; i++)
        next = min_u64(next, max_u64(slots->peers->at[i]->first_step, slots->peers->at[i]->floor));
    return max_u64(next, slot->version + 1);
}

static void offer_to_all(struct slots *slots, uint32_t index)
{
    for (uint32_t i = 0; i < slots->peers->count; i++) {
        peer_offer(slots->peers->at[i], index, slots->at[index].version, slots->reach);
        if (index == slots->holdings->anchor) /* a lookup may have waited for this step */
            channel_wake(slots->peers->at[i]->port.channel);
    }
}

bool slot_withhold(struct slots *slots, uint32_t index)
{
    bool held = slot_is_held(slots, index);
    for (uint32_t i = 0; held && i < slots->peers->count; i++)
        peer_withdraw(slots->peers->at[i], index);
    return held;
}

static void close_step(struct slots *slots, uint32_t index, const struct gradient *last)
{
    struct slot *slot = &slots->at[index];
    bool empty = slots->sums->at[index].count == 0, pinned = keeper_pins(slots->keeper, index);
    if (!empty)
        update(slots, index, last);
    slot->version = empty ? next_version(slots, slot) : slot->version + 1;
    slot->cursor = 0;
    keeper_after_step(slots->keeper, index, slot->version);
    feeder_note_step(slots->feeder, index, empty);
    for (uint32_t i = 0; i < slots->peers->count; i++)
        peer_open_step(slots->peers->at[i], index);
    if (!slot_withhold(slots, index))
        offer_to_all(slots, index);
    if (pinned) /* a gradient that was put off is late now */
        peers_resume(slots->peers);
}

static const struct peer *first_owing(struct slots *slots, uint32_t index)
{
    struct slot *slot = &slots->at[index];
    for (; slot->cursor < slots->peers->count; slot->cursor++) {
        if (peer_owes(slots->peers->at[slot->cursor], index, slot->version))
            return slots->peers->at[slot->cursor];
    }
    return NULL;
}

static bool is_complete(struct slots *slots, uint32_t index)
{
    uint32_t aggregate = slots->holdings->spec->aggregate;
    return slots->at[index].version < slots->reach.step && !slot_is_held(slots, index) &&
           ((aggregate && slots->sums->at[index].count >= aggregate) || !first_owing(slots, index));
}

/* Closes the chunk's steps as far as they are complete, and wakes the peer whose turn it is. */
static void settle(struct slots *slots, uint32_t index)
{
    const Pb__Job *spec = slots->holdings->spec;
    while (!spec->async && is_complete(slots, index))
        close_step(slots, index, NULL);
    if (spec->deterministic && slots->at[index].version < slots->reach.step &&
        !slot_is_held(slots, index))
        channel_resume(first_owing(slots, index)->port.channel);
}

void slot_release(struct slots *slots, uint32_t index)
{
    if (slots->closed && !slots->holdings->spec->async)
        return;
    offer_to_all(slots, index);
    settle(slots, index);
    peers_resume(slots->peers);
}

/* ---- Events that bear on every chunk */

void slots_set_closed(struct slots *slots, bool closed)
{
    slots->closed = closed;
    for (uint32_t i = 0; !closed && i < slots->holdings->count; i++) {
        if (!slot_is_held(slots, i))
            slot_release(slots, i);
    }
}

void slots_advance(struct slots *slots, uint64_t horizon, uint64_t position, bool abstained)
{
    bool sweeps = !slots->holdings->spec->async && (abstained || horizon > slots->reach.step);
    point_raise(&slots->reach, horizon, position);
    for (uint32_t i = 0; sweeps && i < slots->holdings->count; i++)
        settle(slots, i);
}

void slots_note_enrolled(struct slots *slots, uint64_t first_step)
{
    for (uint32_t i = 0; first_step != NEVER && i < slots->holdings->count; i++) {
        if (slots->at[i].version >= first_step)
            slots->at[i].cursor = 0;
    }
}

void slots_note_unmapped(struct slots *slots, uint32_t worker)
{
    row_step_release(slots->rows, worker);
    for (uint32_t i = 0; i < slots->holdings->count; i++)
        sum_release(slots->sums, i, worker);
}

void slots_note_removed(struct slots *slots, uint32_t worker, uint32_t rank)
{
    slots_note_unmapped(slots, worker);
    for (uint32_t i = 0; i < slots->holdings->count; i++) {
        slots->at[i].cursor -= slots->at[i].cursor > rank;
        settle(slots, i);
    }
}

void slots_barrier(struct slots *slots, uint64_t serial, struct point point, struct tensors *copy)
{
    bool async = slots->holdings->spec->async;
    keeper_begin(slots->keeper, serial, point.step, copy);
    for (uint32_t i = 0; i < slots->holdings->count; i++) {
        uint64_t step = !slots->at[i].rule ? point.step
                        : async ? point.step + (serial && serial <= slots->passed_barrier)
                                : slots->at[i].version;
        keeper_look(slots->keeper, i, step, slots->sums->at[i].count > 0);
    }
    if (!async) /* there the barrier's step is ahead of what was pushed */
        slots_advance(slots, point.step, point.position, false);
}

/* ---- Pushes and pulls */

bool slot_puts_off(struct slots *slots, uint32_t index, const struct peer *peer, uint64_t step)
{
    if (slot_is_past(slots, index, step))
        return false;
    bool commutes = slots->peers->count <= 2; /* as two terms do */
    return keeper_pins(slots->keeper, index) || slot_is_held(slots, index) ||
           (slots->holdings->spec->deterministic &&
            !(commutes && slots->sums->at[index].count == 0) && first_owing(slots, index) != peer);
}

static void compare_tunings(struct slots *slots, uint32_t index, const struct gradient *gradient)
{
    const struct slot *slot = &slots->at[index];
    const struct sum *sum = &slots->sums->at[index];
    int at = sum->count > 0 ? tuning_difference(&sum->tuning, gradient->tuning) : -1;
    if (at < 0 || !slot->rule->takes_tuning || slot->version < slots->quiet_settings_until)
        return;
    slots->quiet_settings_until = slot->version + QUIET_STEPS;
    log_warning(slots->log,
                "in step %" PRIu64 " worker %u has %s %g and worker %u has %g; the "
                "older worker's is used. Make schedules follow the token's step",
                slot->version, sum->setter, tuning_name(at), sum->tuning.numbers[at],
                gradient->worker, gradient->tuning->numbers[at]);
}

void slot_pull(struct slots *slots, uint32_t index, struct peer *peer)
{
    peer_grant(peer, index, 0);
    if (slots->feeder->pending[index] == 0)
        peer_offer(peer, index, slots->at[index].version, slots->reach);
}

void slot_push(struct slots *slots, uint32_t index, struct peer *peer, uint64_t step,
               const struct gradient *gradient)
{
    if (slot_is_past(slots, index, step)) {
        if (gradient->quiet)
            return;
        peer_grant(peer, index, PEER_LATE);
        slot_pull(slots, index, peer);
        return;
    }
    if (index == slots->holdings->anchor &&
        !row_step_count(slots->rows, &peer->stage, step, gradient->term.weight)) {
        channel_break(peer->port.channel, "out of memory");
        return;
    }
    compare_tunings(slots, index, gradient);
    sum_count(slots->sums, index, gradient);
    if (slots->holdings->spec->async) {
        update(slots, index, gradient);
        feeder_note_step(slots->feeder, index, false);
        slot_withhold(slots, index);
        slot_pull(slots, index, peer);
        return;
    }
    peer_note_answer(peer, index);
    if (!gradient->quiet)
        peer_grant(peer, index, 0);
    if (is_complete(slots, index))
        close_step(slots, index, gradient);
    else
        sum_keep(slots->sums, index, gradient);
    settle(slots, index);
}
