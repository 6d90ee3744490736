/* The life of a chunk: it collects a step's gradients, closes the step, and offers the new value.
 */
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

#include "proto/base/bf16.h"
#include "proto/pages.h"
#include "psd/lane/lane_state.h"

#define SMALLEST_LOANED_ELEMENTS 1024
#define QUIET_STEPS 1000 /* between two warnings of a kind */

_Static_assert((int)JOB_SGD == OPTIMIZER_SGD && (int)JOB_RMSPROP == OPTIMIZER_RMSPROP &&
                   (int)JOB_ADAM == OPTIMIZER_ADAM && (int)JOB_ADAMW == OPTIMIZER_ADAMW,
               "a job names its optimizer by the kernels' numbers");

static uint32_t index_of(const struct lane *lane, const struct slot *slot)
{
    return (uint32_t)(slot - lane->slots);
}

static const char *name_of(const struct lane *lane, const struct slot *slot)
{
    return lane->spec->variables[slot->chunk->variable]->name;
}

static bool is_full(const struct lane *lane, const struct slot *slot)
{
    return slot->chunk->count * sizeof(float) == lane->pool.block_bytes;
}

static bool accumulates(const struct lane *lane, const struct slot *slot)
{
    return !lane->spec->async && slot->chunk->kind != VARIABLE_FROZEN;
}

static int create_stores(struct lane *lane)
{
    size_t full = 0;
    for (struct slot *slot = lane->slots; slot < lane->slots + lane->slot_count; slot++) {
        if (accumulates(lane, slot) && is_full(lane, slot))
            full++;
        else if (accumulates(lane, slot))
            lane->stores_bytes += round_up(slot->chunk->count, LAYOUT_ALIGNMENT) * sizeof(float);
    }
    lane->stores = pages_alloc(lane->stores_bytes);
    if (!lane->stores || !pool_reserve(&lane->pool, lane->spec->async ? 0 : full + LOANS))
        return -1;
    float *next = lane->stores;
    for (struct slot *slot = lane->slots; slot < lane->slots + lane->slot_count; slot++) {
        if (accumulates(lane, slot) && !is_full(lane, slot)) {
            slot->store = next;
            next += round_up(slot->chunk->count, LAYOUT_ALIGNMENT);
        }
    }
    return 0;
}

int slots_create(struct lane *lane)
{
    const struct tensors *live = lane->config.live;
    uint32_t *numbers = calloc(live->chunk_count + 1, sizeof *numbers);
    if (!numbers)
        return -1;
    lane->slot_count = layout_lane(&live->layout, live->part.index, lane->config.index,
                                   lane->config.lane_count, numbers);
    lane->slots = calloc(lane->slot_count + 1, sizeof *lane->slots);
    for (uint32_t i = 0; lane->slots && i < lane->slot_count; i++) {
        const struct chunk *chunk = &live->layout.chunks[numbers[i]];
        uint32_t group = lane->spec->variables[chunk->variable]->group;
        lane->slots[i] = (struct slot){
            .chunk = chunk,
            .version = chunk->kind == VARIABLE_FROZEN ? NEVER : live->part.point.step,
            .weight_decay = lane->spec->optimizer->weight_decays[group],
        };
        if (lane->spec->wire && chunk_narrows(chunk))
            bf16_narrow(lane->config.narrowed + chunk->shard_offset,
                        live->arrays[0] + chunk->shard_offset, chunk->count);
    }
    free(numbers);
    lane->pool.block_bytes = live->layout.frame_bytes;
    return lane->slots ? create_stores(lane) : -1;
}

void slots_destroy(struct lane *lane)
{
    pool_free(&lane->pool);
    pages_free(lane->stores, lane->stores_bytes);
    free(lane->slots);
}

/* ---- Values out */

/* Lanes of several shards may do so at once. */
static void raise_shared(_Atomic uint64_t *number, uint64_t to)
{
    uint64_t seen = *number;
    while (seen < to && !atomic_compare_exchange_weak(number, &seen, to))
        continue;
}

void slot_publish(const struct lane *lane, const struct slot *slot, struct peer *peer)
{
    const struct chunk *chunk = slot->chunk;
    float *to = peer->values + chunk->offset;
    struct reach *reach = reach_of(peer->values, lane->config.live->layout.arena_bytes);
    raise_shared(&reach->horizon, lane->horizon);
    raise_shared(&reach->position, lane->position);
    if (peer_narrows(peer, chunk))
        bf16_widen(to, lane->config.narrowed + chunk->shard_offset, chunk->count);
    else
        lane->kernels->publish(to, lane->config.live->arrays[0] + chunk->shard_offset,
                               chunk->count);
    peer->flags[index_of(lane, slot)] |= PUBLISHED;
    pace_note_value(peer, slot, chunk->count * sizeof(float));
}

void slot_offer(struct lane *lane, struct slot *slot, struct peer *peer)
{
    uint32_t index = index_of(lane, slot);
    if ((peer->flags[index] & (GRANTED | ANSWERED)) != GRANTED || slot->version < peer->floor)
        return;
    if (peer->values)
        slot_publish(lane, slot, peer); /* now, while the value is in the cache */
    bitset_add(&peer->ready, index);
    channel_wake(peer->channel);
}

void peer_begin_sending(struct peer *peer, uint32_t index)
{
    peer->flags[index] |= SENDING;
    peer->sending[peer->sending_count++] = index;
    peer->lane->slots[index].readers++;
}

void peer_end_sending(struct peer *peer)
{
    for (uint32_t i = 0; i < peer->sending_count; i++) {
        peer->flags[peer->sending[i]] &= ~SENDING;
        peer->lane->slots[peer->sending[i]].readers--;
    }
    peer->sending_count = 0;
}

/* Copy on write: a slow reader keeps the rest of its frame, and stalls nobody. */
void slot_evict_readers(struct lane *lane, struct slot *slot)
{
    for (uint32_t i = 0; slot->readers > 0 && i < lane->peer_count; i++) {
        if (lane->peers[i]->flags[index_of(lane, slot)] & SENDING) {
            channel_spill(lane->peers[i]->channel);
            peer_end_sending(lane->peers[i]);
        }
    }
}

/* ---- Snapshots */

void slot_copy(struct lane *lane, struct slot *slot)
{
    if (!slot->to_copy || !slot->ripe)
        return;
    if (!lane->copy->borrowed)
        tensors_copy_chunk(lane->copy, lane->config.live, slot->chunk);
    slot->to_copy = false;
    if (--lane->uncopied == 0)
        lane->config.wake(lane->config.context);
}

void slot_ripen(struct lane *lane, struct slot *slot)
{
    slot->ripe = true;
    if (lane->copy->borrowed)
        slot_copy(lane, slot);
}

bool slot_is_pinned(const struct lane *lane, const struct slot *slot)
{
    return lane->sealed || (slot->ripe && lane->copy->borrowed);
}

/* ---- Loans */

static void repay(struct lane *lane, struct loan **loan)
{
    if (*loan && --(*loan)->users == 0)
        pool_give(&lane->pool, (*loan)->block);
    *loan = NULL;
}

static bool borrow(struct lane *lane, struct slot *slot, struct peer *peer)
{
    for (struct loan *loan = lane->loans; !peer->loan && loan < lane->loans + LOANS; loan++) {
        if (loan->users == 0) {
            *loan = (struct loan){peer->block, 1};
            peer->loan = loan;
        }
    }
    slot->loan = peer->loan;
    if (slot->loan)
        slot->loan->users++;
    return slot->loan != NULL;
}

void peer_end_frame(struct peer *peer)
{
    if (peer->loan) {
        repay(peer->lane, &peer->loan);
        peer->block = pool_take(&peer->lane->pool);
    }
    peer->taken = 0;
}

/* ---- Closing a step */

static void apply(struct lane *lane, struct slot *slot, struct term earlier, struct term last)
{
    static const struct optimizer assign = {.kind = OPTIMIZER_ASSIGN};
    const struct chunk *chunk = slot->chunk;
    struct tensors *live = lane->config.live;
    bool trained = chunk->kind == VARIABLE_TRAINED;
    slot_copy(lane, slot);
    struct update update = {
        .optimizer = trained ? &lane->optimizer : &assign,
        .learning_rate = slot->rate,
        .weight_decay = trained ? slot->weight_decay : 0,
        .number = ++live->updates[chunk->shard_index],
        .earlier = earlier,
        .last = last,
        .total_weight = (float)slot->total_weight,
        .value = live->arrays[0] + chunk->shard_offset,
        .count = chunk->count,
    };
    if (slot->count == 1) /* the mean of one gradient is that gradient, to the bit */
        update.last.weight = update.total_weight = 1;
    for (unsigned i = 1; i < live->array_count; i++)
        update.state[i - 1] = live->arrays[i] + chunk->shard_offset;
    if (lane->spec->wire && chunk_narrows(chunk))
        update.narrowed = lane->config.narrowed + chunk->shard_offset;
    slot_evict_readers(lane, slot);
    slot->updated = true;
    lane->updated = true;
    if (!lane->kernels->apply(&update) && lane->horizon >= lane->quiet_overflow_until) {
        lane->quiet_overflow_until = lane->horizon + QUIET_STEPS;
        log_warning(lane->config.log,
                    "step %" PRIu64 " would make '%s' overflow, so part of it keeps its value; "
                    "lower the learning rate",
                    lane->horizon - 1, name_of(lane, slot));
    }
}

static void empty(struct lane *lane, struct slot *slot)
{
    if (slot->store && is_full(lane, slot)) {
        pool_give(&lane->pool, slot->store);
        slot->store = NULL;
    }
    repay(lane, &slot->loan);
    slot->sum = (struct term){0};
    slot->holder = NULL;
    slot->count = 0;
    slot->total_weight = 0;
}

/* The next step that can hold anything. Empty ones before it are skipped at once. */
static uint64_t next_version(const struct lane *lane, const struct slot *slot)
{
    uint64_t next = lane->horizon;
    for (uint32_t i = 0; i < lane->peer_count; i++)
        next = min_u64(next, max_u64(lane->peers[i]->first_step, lane->peers[i]->floor));
    return max_u64(next, slot->version + 1);
}

/* `last` is counted in the slot already, but not added. Its data is NULL if there is none. */
static void close_step(struct lane *lane, struct slot *slot, struct term last)
{
    if (last.data)
        apply(lane, slot, slot->sum, last);
    else if (slot->count > 0)
        apply(lane, slot, last, slot->sum);
    slot->version = slot->count > 0 ? slot->version + 1 : next_version(lane, slot);
    slot->cursor = 0;
    empty(lane, slot);
    if (slot->to_copy && slot->version >= lane->copy_step) {
        slot_ripen(lane, slot);
        slot_copy(lane, slot); /* now, while it is in the cache */
    }
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        lane->peers[i]->flags[index_of(lane, slot)] &= ~(ANSWERED | PUBLISHED);
        slot_offer(lane, slot, lane->peers[i]);
    }
}

bool slot_awaits(const struct lane *lane, const struct slot *slot, const struct peer *peer)
{
    return peer->first_step <= slot->version && peer->floor <= slot->version &&
           !(peer->flags[index_of(lane, slot)] & ANSWERED);
}

static const struct peer *first_awaited(const struct lane *lane, struct slot *slot)
{
    for (; slot->cursor < lane->peer_count; slot->cursor++) {
        if (slot_awaits(lane, slot, lane->peers[slot->cursor]))
            return lane->peers[slot->cursor];
    }
    return NULL;
}

static bool is_complete(const struct lane *lane, struct slot *slot)
{
    return slot->version < lane->horizon &&
           ((lane->spec->aggregate && slot->count >= lane->spec->aggregate) ||
            !first_awaited(lane, slot));
}

bool slot_is_turn(struct lane *lane, struct slot *slot, const struct peer *peer)
{
    bool commutes = lane->peer_count <= 2 && slot->count == 0; /* as two terms do */
    return !lane->spec->deterministic || commutes || slot->version >= lane->horizon ||
           !slot_awaits(lane, slot, peer) || first_awaited(lane, slot) == peer;
}

/* ---- Gradients in */

static void close_if_complete(struct lane *lane, struct slot *slot)
{
    while (is_complete(lane, slot))
        close_step(lane, slot, (struct term){0});
}

/* Makes the accumulator hold the first gradient as it is, or else add another. */
static void accumulate(struct lane *lane, struct slot *slot, struct term earlier, struct term last)
{
    float pending_weight = earlier.data ? 1 : last.weight;
    if (!earlier.data)
        last.weight = 1;
    if (!slot->store)
        slot->store = pool_take(&lane->pool);
    lane->kernels->add(slot->store, earlier, last, slot->chunk->count);
    repay(lane, &slot->loan);
    slot->sum = (struct term){slot->store, pending_weight, false};
    slot->holder = NULL;
}

void slots_release(struct lane *lane, struct peer *peer)
{
    for (struct slot *slot = lane->slots; slot < lane->slots + lane->slot_count; slot++) {
        if (slot->holder == peer)
            accumulate(lane, slot, (struct term){0}, slot->sum);
    }
}

void slots_sweep(struct lane *lane)
{
    for (uint32_t i = 0; !lane->spec->async && i < lane->slot_count; i++)
        close_if_complete(lane, &lane->slots[i]);
}

/* A step has the rate of its longest-serving contributor, who has the lowest id. */
static void count_in(struct lane *lane, struct slot *slot, const struct peer *peer, float weight,
                     double rate)
{
    if (slot->count > 0 && rate != slot->rate && slot->chunk->kind == VARIABLE_TRAINED &&
        slot->version >= lane->quiet_rates_until) {
        lane->quiet_rates_until = slot->version + QUIET_STEPS;
        log_warning(lane->config.log,
                    "in step %" PRIu64 " worker %u has learning rate %g and worker %u has %g; the "
                    "older worker's is used. Make schedules follow the token's step",
                    slot->version, slot->rate_giver, slot->rate, peer->id, rate);
    }
    if (slot->count == 0 || peer->id < slot->rate_giver) {
        slot->rate = rate;
        slot->rate_giver = peer->id;
    }
    slot->count++;
    slot->total_weight += weight;
}

static void push_sync(struct lane *lane, struct slot *slot, struct peer *peer, struct term gradient,
                      double rate)
{
    peer->flags[index_of(lane, slot)] |= ANSWERED;
    bool first = slot->count == 0;
    bool stays = first && !peer->gradients && !gradient.bf16;
    bool holds = first && peer->gradients && !gradient.bf16 && lane->spec->aggregate != 1 &&
                 first_awaited(lane, slot);
    count_in(lane, slot, peer, gradient.weight, rate);
    if (holds) {
        slot->sum = gradient;
        slot->holder = peer;
    } else if (is_complete(lane, slot)) {
        close_step(lane, slot, gradient);
    } else if (stays && is_full(lane, slot)) {
        slot->sum = gradient;
        slot->store = peer->block;
        peer->block = pool_take(&lane->pool);
    } else if (stays && slot->chunk->count >= SMALLEST_LOANED_ELEMENTS &&
               borrow(lane, slot, peer)) {
        slot->sum = gradient;
    } else {
        accumulate(lane, slot, slot->sum, gradient);
    }
}

void slot_push(struct lane *lane, struct slot *slot, struct peer *peer, uint64_t step,
               struct term gradient, double rate)
{
    peer->flags[index_of(lane, slot)] |= GRANTED;
    if (lane->spec->async) {
        count_in(lane, slot, peer, gradient.weight, rate);
        apply(lane, slot, (struct term){0}, gradient);
        empty(lane, slot);
        slot_offer(lane, slot, peer);
    } else if (step < slot->version) {
        peer->flags[index_of(lane, slot)] |= LATE;
        peer->late_steps += peer->after_late_step != step + 1;
        peer->after_late_step = step + 1;
        slot_offer(lane, slot, peer);
    } else {
        push_sync(lane, slot, peer, gradient, rate);
        close_if_complete(lane, slot);
    }
}
