#include "psd/core/lane_state.h"
#include "psd/core/shard_state.h"

#include <stdio.h>
#include <string.h>

static void arrive(struct arrival *arrival, uint32_t worker, const char name[WORKER_NAME_BYTES],
                   uint64_t next_step, uint64_t at_ns, uint64_t own_ns)
{
    *arrival = (struct arrival){worker, .next_step = next_step, .at_ns = at_ns, .own_ns = own_ns};
    memcpy(arrival->name, name, sizeof arrival->name);
}

/* The part of a wait that the last worker's own loop explains. */
static uint64_t slower_ns(const struct arrival *last, const struct delays *waiter, uint64_t wait_ns)
{
    return min_u64(wait_ns, last->own_ns - min_u64(last->own_ns, waiter->own_ns));
}

static Pb__Delays *tell(struct delays *delays, struct arrival *last, Pb__Delays *room)
{
    pb__delays__init(room);
    room->held_ns = delays->held_ns;
    room->crossing_ns = delays->crossing_ns;
    room->alone_ns = delays->alone_ns;
    room->holding_ns = delays->holding_ns;
    if (delays->held_ns + delays->alone_ns > 0) {
        room->worker = last->worker;
        room->name = last->name;
    }
    delays->held_ns = delays->crossing_ns = delays->alone_ns = delays->holding_ns = 0;
    delays->due = false;
    return room;
}

/* ---- Lanes */

static uint64_t busy_ns(const struct lane *lane)
{
    return lane->config.thread_cpu_ns ? lane->config.thread_cpu_ns() : 0;
}

void delays_attach(struct peer *peer, const char *name)
{
    snprintf(peer->name, sizeof peer->name, "%s", name);
    peer->delays.told_busy_ns = busy_ns(peer->lane);
}

static bool is_delivered(const struct lane *lane, const struct peer *leaver)
{
    if (lane->spec->aggregate && lane->pace.deliveries >= lane->spec->aggregate)
        return true;
    for (uint32_t i = lane->peer_count; i-- > 0;) {
        if (lane->peers[i] != leaver && pace_owes_newest_step(lane->peers[i]))
            return false;
    }
    return true;
}

static bool waited_for(const struct peer *peer, const struct peer *last)
{
    const struct lane *lane = peer->lane;
    return peer != last && peer->pace.in_time && peer->pace.next_step == lane->pace.next_step &&
           !job_adds_in_turn(lane->spec);
}

static void divide_waits(struct peer *last)
{
    struct lane *lane = last->lane;
    uint64_t end_ns = lane->last.at_ns, second_ns = 0, holding_ns = 0;
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        if (waited_for(lane->peers[i], last))
            second_ns = max_u64(second_ns, lane->peers[i]->pace.began_ns);
    }
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        struct peer *peer = lane->peers[i];
        peer->delays.due = true;
        if (!waited_for(peer, last))
            continue;
        uint64_t wait_ns = end_ns - peer->pace.began_ns;
        uint64_t held_ns = slower_ns(&lane->last, &peer->delays, wait_ns);
        /* That shared memory beats a link says nothing about whose link it is. */
        bool comparable = last->values || !peer->values;
        uint64_t alone_ns = comparable ? min_u64(wait_ns - held_ns, end_ns - second_ns) : 0;
        peer->delays.held_ns += held_ns;
        peer->delays.crossing_ns += last->values ? 0 : wait_ns - held_ns;
        peer->delays.alone_ns += alone_ns;
        holding_ns = max_u64(holding_ns, held_ns + alone_ns);
    }
    last->delays.holding_ns += holding_ns;
}

void delays_note_delivery(struct peer *peer, bool leaves)
{
    struct lane *lane = peer->lane;
    const struct lane_pace *pace = &lane->pace;
    if (lane->last.next_step == pace->next_step || !is_delivered(lane, leaves ? peer : NULL))
        return;
    arrive(&lane->last, peer->id, peer->name, pace->next_step, pace->last_ns,
           leaves ? UINT64_MAX : peer->delays.own_ns);
    divide_waits(peer);
    if (pace->last_ns > pace->first_ns)
        journal_note_wait(peer);
}

Pb__Delays *delays_of_peer(struct peer *peer, Pb__Delays *room)
{
    if (!peer->delays.due)
        return NULL;
    tell(&peer->delays, &peer->lane->last, room);
    room->busy_ns = busy_ns(peer->lane) - peer->delays.told_busy_ns;
    peer->delays.told_busy_ns += room->busy_ns;
    return room;
}

/* ---- The token queue */

static bool queue_times(const struct shard *shard)
{
    return shard->queue.spec->async || job_adds_in_turn(shard->queue.spec);
}

/* Who was last in a sync step is sure only when somebody has finished the next. */
void delays_note_ask(struct session *session, uint64_t own_ns)
{
    struct shard *shard = session->shard;
    if (!queue_times(shard))
        return;
    struct delays *delays = &session->watch.delays;
    uint64_t next_step = shard->queue.spec->async ? 0 : session->member.next_step;
    const struct arrival *before = &shard->job.last_asks[(next_step + 1) % 2];
    if (before->next_step + 1 == next_step && delays->asked_ns &&
        before->at_ns > delays->asked_ns) {
        uint64_t wait_ns = before->at_ns - delays->asked_ns;
        delays->held_ns = slower_ns(before, delays, wait_ns);
        delays->crossing_ns = wait_ns - delays->held_ns;
        session->watch.held_for = *before;
    }
    delays->asked_ns = shard->config.now_ns();
    delays->own_ns = own_ns;
    arrive(&shard->job.last_asks[next_step % 2], session->worker, session->name, next_step,
           delays->asked_ns, own_ns);
}

Pb__Delays *delays_of_session(struct session *session, Pb__Delays *room)
{
    struct shard *shard = session->shard;
    struct watch *watch = &session->watch;
    struct delays *delays = &watch->delays;
    if (!queue_times(shard))
        return NULL;
    if (shard->queue.spec->async) { /* whoever asked last has set this token free */
        watch->held_for = shard->job.last_asks[0];
        delays->held_ns = watch->held_for.at_ns - delays->asked_ns;
    }
    delays->holding_ns = watch->counts.waited_ns - delays->told_waited_ns;
    delays->told_waited_ns = watch->counts.waited_ns;
    return tell(delays, &watch->held_for, room);
}
