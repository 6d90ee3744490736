/* A lane's peers, and the frames that it exchanges with them. */
#include <inttypes.h>
#include <math.h>

#include "proto/base/bf16.h"
#include "psd/lane/lane_state.h"

#define COPIED_AT_ONCE_BYTES (4 * MIB)

/* ---- Work in */

static void raise_horizon(struct lane *lane, uint64_t horizon, uint64_t position)
{
    lane->position = max_u64(lane->position, position);
    lane->horizon = max_u64(lane->horizon, horizon);
}

/* Each waiting peer looks again at what it waits for. */
static void resume_peers(struct lane *lane)
{
    for (uint32_t i = 0; lane->any_paused && i < lane->peer_count; i++)
        channel_resume(lane->peers[i]->channel);
    lane->any_paused = false;
}

static int check_work(const struct peer *peer, const struct frame *frame, struct error *error)
{
    const struct lane *lane = peer->lane;
    const Pb__Work *work = frame->header;
    if (frame->type != MESSAGE_WORK)
        return frame_unexpected(frame, error);
    if (work->n_rates != work->n_pushes || work->n_pushes + work->n_pulls > MAX_FRAME_CHUNKS ||
        (work->horizon | work->position) >= MAX_COUNTER || work->step >= MAX_COUNTER ||
        work->step + (work->n_pushes > 0) > work->horizon ||
        (work->n_pushes > 0 && (work->samples == 0 || work->samples > MAX_SAMPLES)))
        return error_set(error, "it sent a Work frame that contradicts itself");
    for (size_t i = 0; i < work->n_pulls; i++) {
        if (work->pulls[i] >= lane->slot_count)
            return error_set(error, "it pulled a chunk that does not exist");
    }
    size_t size = 0;
    for (size_t i = 0; i < work->n_pushes; i++) {
        if (work->pushes[i] >= lane->slot_count || lane->slots[work->pushes[i]].version == NEVER)
            return error_set(error, "it pushed a chunk that is frozen or does not exist");
        if (!isfinite(work->rates[i]) || work->rates[i] < 0)
            return error_set(error, "it sent the learning rate %g", work->rates[i]);
        if (!peer->gradients)
            size += chunk_wire_bytes(lane->slots[work->pushes[i]].chunk, lane->spec->wire);
    }
    if (size != frame->payload_size || size > lane->pool.block_bytes)
        return error_set(error, "it sent %zu bytes for chunks of %zu", frame->payload_size, size);
    return 0;
}

static void *route_work(void *owner, const struct frame *frame, struct error *error)
{
    struct peer *peer = owner;
    if (frame->type == MESSAGE_PUT)
        return transfers_route_put(peer, frame, error);
    return check_work(peer, frame, error) < 0 ? NULL : peer->block;
}

/* The same bits need the rounding that the network would have done. */
static bool narrows_mapped(const struct lane *lane)
{
    return lane->spec->wire && lane->spec->deterministic;
}

static int take_pushes(struct peer *peer, const struct frame *frame, struct error *error)
{
    struct lane *lane = peer->lane;
    const Pb__Work *work = frame->header;
    size_t offset = 0;
    for (uint32_t i = 0; i < work->n_pushes; i++) {
        struct slot *slot = &lane->slots[work->pushes[i]];
        struct term gradient = {.weight = (float)work->samples};
        size_t size = slot->chunk->count * sizeof(float);
        if (peer->gradients) {
            gradient.data = peer->gradients + slot->chunk->offset;
        } else {
            gradient.data = frame->payload + offset;
            gradient.bf16 = lane->spec->wire && chunk_narrows(slot->chunk);
            size = chunk_wire_bytes(slot->chunk, lane->spec->wire);
            offset += size;
        }
        if (i < peer->taken)
            continue;
        if (!lane->spec->async && peer->first_step == NEVER)
            return error_set(error, "it is not on the newest roster");
        if ((peer->flags[work->pushes[i]] & GRANTED) ||
            (!lane->spec->async && (work->step > slot->version || work->step < peer->first_step)))
            return error_set(error,
                             "it pushed for step %" PRIu64 " without that step's value or token",
                             work->step);
        bool late = !lane->spec->async && work->step < slot->version;
        if (!slot_is_turn(lane, slot, peer) || (!late && slot_is_pinned(lane, slot)))
            return FRAME_LATER;
        if (peer->gradients && narrows_mapped(lane) && chunk_narrows(slot->chunk)) {
            bf16_narrow(peer->block, gradient.data, slot->chunk->count);
            gradient = (struct term){peer->block, gradient.weight, true};
        }
        pace_note_push(peer, slot, size);
        slot_push(lane, slot, peer, work->step, gradient, work->rates[i]);
        peer->taken++;
    }
    return 0;
}

static int receive_work(void *owner, const struct frame *frame, struct error *error)
{
    struct peer *peer = owner;
    struct lane *lane = peer->lane;
    const Pb__Work *work = frame->header;
    if (frame->type == MESSAGE_GET || frame->type == MESSAGE_PUT)
        return transfers_receive_from(peer, frame, error);
    if (frame->payload_size == 0 && check_work(peer, frame, error) < 0)
        return -1;
    if (work->roster > lane->roster_version || work->barrier > lane->barrier_serial) {
        lane->any_paused = true; /* the news is on its way, over the control connection */
        return FRAME_LATER;
    }
    uint64_t floor = lane->spec->async ? 0 : work->step;
    if (floor < peer->floor)
        return error_set(error, "it went back from step %" PRIu64, peer->floor);
    bool advances = floor > peer->floor || work->horizon > lane->horizon;
    uint32_t taken_before = peer->taken;
    peer->delays.own_ns = work->own_ns;
    pace_note_floor(peer, floor);
    peer->floor = floor;
    peer->exact |= work->exact;
    raise_horizon(lane, work->horizon, work->position);
    if (advances)
        slots_sweep(lane);
    int result = take_pushes(peer, frame, error);
    if (advances || peer->taken > taken_before)
        resume_peers(lane);
    lane->any_paused |= result == FRAME_LATER;
    if (result != 0)
        return result;
    peer_end_frame(peer);
    for (size_t i = 0; i < work->n_pulls; i++) {
        peer->flags[work->pulls[i]] |= GRANTED;
        slot_offer(lane, &lane->slots[work->pulls[i]], peer);
    }
    return 0;
}

static int receive_frame(void *owner, const struct frame *frame, struct error *error)
{
    struct peer *peer = owner;
    struct lane *lane = peer->lane;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (!lane->trace_ring || frame->type != MESSAGE_WORK)
        return receive_work(peer, frame, error);
    uint64_t begin_ns = lane->config.now_ns();
    lane->updated = false;
    int result = receive_work(peer, frame, error);
    if (result == 0)
        tracing_note_work(peer, frame->header, begin_ns);
    return result;
}

/* ---- Values out */

static void lend_value(struct peer *peer, uint32_t index, size_t size)
{
    const struct lane_config *config = &peer->lane->config;
    struct slot *slot = &peer->lane->slots[index];
    if (peer_narrows(peer, slot->chunk))
        gather_add(&peer->gather, config->narrowed + slot->chunk->shard_offset, size);
    else
        gather_add(&peer->gather, config->live->arrays[0] + slot->chunk->shard_offset, size);
    peer_begin_sending(peer, index);
    pace_note_value(peer, slot, size);
}

/* The lowest chunks go first, since forward needs them first. */
static void send_values(void *owner)
{
    struct peer *peer = owner;
    struct lane *lane = peer->lane;
    uint32_t chunks[MAX_FRAME_CHUNKS], late[MAX_FRAME_CHUNKS];
    uint64_t versions[MAX_FRAME_CHUNKS];
    Pb__Values values = PB__VALUES__INIT;
    peer_end_sending(peer);
    peer->gather.count = peer->gather.size = 0;
    while (peer->ready.count > 0 && values.n_chunks < MAX_FRAME_CHUNKS) {
        uint32_t index = bitset_lowest(&peer->ready);
        const struct slot *slot = &lane->slots[index];
        size_t size = chunk_wire_bytes(slot->chunk, lane->spec->wire && !peer->exact);
        if (peer->gather.size + size > lane->pool.block_bytes)
            break;
        bitset_pop(&peer->ready);
        if (!peer->values)
            lend_value(peer, index, size);
        else if (!(peer->flags[index] & PUBLISHED))
            slot_publish(lane, slot, peer);
        if (peer->flags[index] & LATE)
            late[values.n_late++] = index;
        peer->flags[index] &= ~(GRANTED | PUBLISHED | LATE);
        versions[values.n_versions++] = slot->version;
        chunks[values.n_chunks++] = index;
    }
    if (values.n_chunks == 0) {
        transfers_send_got(peer);
        return;
    }
    values.chunks = chunks;
    values.versions = versions;
    values.late = late;
    values.exact = peer->exact;
    values.horizon = lane->horizon;
    values.position = lane->position;
    Pb__Delays delays;
    values.delays = delays_of_peer(peer, &delays);
    channel_send_gather(peer->channel, &values.base, &peer->gather);
}

/* ---- Peers */

static void reset_cursors(struct lane *lane)
{
    for (uint32_t i = 0; i < lane->slot_count; i++)
        lane->slots[i].cursor = 0;
}

static void free_peer(struct peer *peer)
{
    bitset_free(&peer->ready);
    bitset_free(&peer->gets);
    free(peer->put);
    free(peer->flags);
    free(peer);
}

static void remove_peer(struct lane *lane, struct peer *peer)
{
    pace_note_going(peer);
    peer_end_sending(peer);
    peer_end_frame(peer);
    slots_release(lane, peer);
    if (peer->block) {
        pool_give(&lane->pool, peer->block);
        pool_unreserve(&lane->pool, 1);
    }
    uint32_t at = 0;
    while (lane->peers[at] != peer)
        at++;
    for (lane->peer_count--; at < lane->peer_count; at++)
        lane->peers[at] = lane->peers[at + 1];
    reset_cursors(lane);
    slots_sweep(lane);
    resume_peers(lane);
}

static void lose_peer(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct peer *peer = owner;
    struct lane *lane = peer->lane;
    error_format(&peer->loss, "%s", reason);
    remove_peer(lane, peer);
    peer->next_lost = lane->lost;
    lane->lost = peer;
    lane->config.wake(lane->config.context);
}

static const struct channel_handler peer_handler = {
    .route = route_work,
    .receive = receive_frame,
    .drained = send_values,
    .lost = lose_peer,
};

static struct peer *create_peer(struct lane *lane, struct channel *channel)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return NULL;
    uint64_t arena_bytes = lane->config.live->layout.arena_bytes;
    bool mapped = channel->shared && channel->shared_size == 2 * arena_bytes;
    bool has_block = !mapped || narrows_mapped(lane);
    peer->flags = calloc(lane->slot_count + 1, 1);
    if (!peer->flags || !bitset_init(&peer->ready, lane->slot_count) ||
        !bitset_init(&peer->gets, lane->slot_count) ||
        (has_block && !pool_reserve(&lane->pool, 1))) {
        free_peer(peer);
        return NULL;
    }
    if (mapped) {
        peer->values = (float *)channel->shared;
        peer->gradients = (const float *)(channel->shared + arena_bytes);
    }
    if (has_block)
        peer->block = pool_take(&lane->pool);
    peer->lane = lane;
    peer->channel = channel;
    peer->first_step = NEVER;
    return peer;
}

bool lane_attach(struct lane *lane, uint32_t worker, const char *name, struct channel *channel)
{
    struct peer *peer = lane->peer_count < MAX_WORKERS ? create_peer(lane, channel) : NULL;
    if (!peer) {
        channel_close(channel);
        return false;
    }
    peer->id = worker;
    delays_attach(peer, name);
    uint32_t at = lane->peer_count++;
    for (; at > 0 && lane->peers[at - 1]->id > worker; at--)
        lane->peers[at] = lane->peers[at - 1];
    lane->peers[at] = peer;
    reset_cursors(lane);
    channel_adopt(channel, &peer_handler, peer);
    Pb__Linked linked = PB__LINKED__INIT;
    linked.mapped = peer->values != NULL;
    channel_send(channel, &linked.base);
    return true;
}

static struct peer_report describe_peer(const struct peer *peer)
{
    return (struct peer_report){
        .worker = peer->id,
        .mapped = peer->values != NULL,
        .late_steps = peer->late_steps,
        .counts = peer->pace.counts,
    };
}

void lane_detach(struct lane *lane, uint32_t worker, const char *farewell, struct peer_report *last)
{
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        struct peer *peer = lane->peers[i];
        if (peer->id == worker) {
            if (farewell)
                channel_refuse(peer->channel, false, "%s", farewell);
            else
                channel_close(peer->channel);
            remove_peer(lane, peer);
            *last = describe_peer(peer);
            free_peer(peer);
            return;
        }
    }
}

uint32_t lane_take_loss(struct lane *lane, struct error *reason, struct peer_report *last)
{
    struct peer *peer = lane->lost;
    if (!peer)
        return 0;
    uint32_t worker = peer->id;
    *reason = peer->loss;
    *last = describe_peer(peer);
    lane->lost = peer->next_lost;
    free_peer(peer);
    return worker;
}

void lane_tick(struct lane *lane, uint64_t awake_ms, uint64_t limit_ms)
{
    for (uint32_t i = lane->peer_count; i-- > 0;) {
        struct peer *peer = lane->peers[i];
        struct channel *channel = peer->channel;
        peer->silent_ms = channel->heard || channel->paused ? 0 : peer->silent_ms + awake_ms;
        channel->heard = false;
        if (peer->silent_ms >= limit_ms) {
            struct error reason;
            error_format(&reason, "its data connection was silent for %g s",
                         (double)limit_ms / 1000);
            channel_lose(channel, LOSS_BROKEN, reason.text);
        } else if (channel_is_drained(channel)) {
            channel_send(channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
        }
    }
}

/* ---- News from the shard */

void lane_set_roster(struct lane *lane, const Pb__Roster *roster)
{
    uint32_t at = 0;
    for (size_t i = 0; i < roster->n_workers; i++) {
        while (at < lane->peer_count && lane->peers[at]->id < roster->workers[i])
            at++;
        if (at < lane->peer_count && lane->peers[at]->id == roster->workers[i] &&
            lane->peers[at]->first_step == NEVER)
            lane->peers[at]->first_step = roster->first_steps[i];
    }
    lane->roster_version = roster->version;
    reset_cursors(lane);
    resume_peers(lane);
}

void lane_barrier(struct lane *lane, uint64_t serial, struct point point, struct tensors *copy)
{
    lane->barrier_serial = max_u64(lane->barrier_serial, serial);
    lane->copy = copy;
    lane->copy_step = point.step;
    lane->copy_missed = false;
    lane->copy_cursor = 0;
    lane->uncopied = copy ? lane->slot_count : 0;
    for (struct slot *slot = lane->slots; slot < lane->slots + lane->slot_count; slot++) {
        bool steps = !lane->spec->async && slot->version != NEVER;
        lane->copy_missed |= steps && slot->version > point.step;
        /* Gradients that are in already would close the step under a snapshot in place. */
        lane->copy_missed |=
            copy && copy->borrowed && slot->version == point.step && slot->count > 0;
        slot->to_copy = copy != NULL;
        slot->ripe = false;
        if (copy && (!steps || slot->version >= point.step))
            slot_ripen(lane, slot);
    }
    if (!lane->spec->async) /* there the barrier's step is ahead of what was pushed */
        raise_horizon(lane, point.step, point.position);
    slots_sweep(lane);
    resume_peers(lane);
}

void lane_copy_some(struct lane *lane)
{
    uint64_t bytes = 0;
    for (; lane->uncopied > 0 && lane->copy_cursor < lane->slot_count; lane->copy_cursor++) {
        struct slot *slot = &lane->slots[lane->copy_cursor];
        if (bytes >= COPIED_AT_ONCE_BYTES) {
            lane->config.wake(lane->config.context);
            return;
        }
        if (slot->to_copy && slot->ripe)
            bytes += slot->chunk->count * sizeof(float) * lane->copy->array_count;
        slot_copy(lane, slot);
    }
}

void lane_seal(struct lane *lane, bool sealed)
{
    lane->sealed = sealed;
    resume_peers(lane);
}

enum snapshot_state lane_snapshot_state(const struct lane *lane)
{
    if (lane->uncopied > 0)
        return SNAPSHOT_PENDING;
    return lane->copy_missed ? SNAPSHOT_MISSED : SNAPSHOT_WHOLE;
}

void lane_progress(const struct lane *lane, struct point *point)
{
    point_raise(point, lane->horizon, lane->position);
}

void lane_report(struct lane *lane, void (*report)(void *context, const struct peer_report *),
                 void *context)
{
    const struct slot *oldest = NULL;
    for (uint32_t i = 0; !lane->spec->async && i < lane->slot_count; i++) {
        if (lane->slots[i].version < (oldest ? oldest->version : lane->horizon))
            oldest = &lane->slots[i];
    }
    pace_catch_up(lane);
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        struct peer_report peer = describe_peer(lane->peers[i]);
        peer.awaited = oldest && !lane->sealed && slot_awaits(lane, oldest, lane->peers[i]);
        peer.step = oldest ? oldest->version : 0;
        report(context, &peer);
    }
}

struct traffic lane_traffic(const struct lane *lane)
{
    return lane->pace.traffic;
}

struct lane *lane_create(const struct lane_config *config)
{
    struct lane *lane = calloc(1, sizeof *lane);
    if (!lane)
        return NULL;
    const Pb__Optimizer *optimizer = config->live->job.spec->optimizer;
    lane->config = *config;
    lane->spec = config->live->job.spec;
    lane->kernels = kernels_best();
    lane->optimizer = (struct optimizer){
        .kind = (enum optimizer_kind)optimizer->kind,
        .nesterov = optimizer->nesterov,
        .momentum = optimizer->momentum,
        .alpha = optimizer->alpha,
        .beta1 = optimizer->beta1,
        .beta2 = optimizer->beta2,
        .epsilon = optimizer->epsilon,
    };
    raise_horizon(lane, config->live->part.point.step, config->live->part.point.position);
    if (slots_create(lane) < 0) {
        lane_destroy(lane);
        return NULL;
    }
    pace_init(lane);
    return lane;
}

void lane_destroy(struct lane *lane)
{
    struct error reason;
    struct peer_report last;
    while (lane_take_loss(lane, &reason, &last))
        continue;
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        channel_close(lane->peers[i]->channel);
        free_peer(lane->peers[i]);
    }
    slots_destroy(lane);
    free(lane);
}
