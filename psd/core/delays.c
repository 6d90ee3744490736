#include "psd/core/lane_state.h"
#include "psd/core/shard_state.h"

#include <stdio.h>
#include <string.h>

static void arrive(struct arrival *arrival, uint32_t worker, const char name[WORKER_NAME_BYTES],
                   uint64_t next_step, uint64_t at_ns)
{
    *arrival = (struct arrival){.worker = worker, .next_step = next_step, .at_ns = at_ns};
    memcpy(arrival->name, name, sizeof arrival->name);
}

static Pb__Delays *tell(struct delays *delays, struct arrival *last, uint64_t holding_ns,
                        Pb__Delays *room)
{
    pb__delays__init(room);
    room->holding_ns = holding_ns - delays->told_holding_ns;
    room->held_ns = delays->held_ns;
    if (delays->held_ns > 0) {
        room->worker = last->worker;
        room->name = last->name;
    }
    delays->told_holding_ns = holding_ns;
    delays->held_ns = 0;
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

void delays_note_delivery(struct peer *peer, bool leaves)
{
    struct lane *lane = peer->lane;
    const struct lane_pace *pace = &lane->pace;
    if (lane->last.next_step == pace->next_step || !is_delivered(lane, leaves ? peer : NULL))
        return;
    arrive(&lane->last, peer->id, peer->name, pace->next_step, pace->last_ns);
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        struct peer *other = lane->peers[i];
        other->delays.due = true;
        if (other->pace.in_time && other->pace.next_step == pace->next_step &&
            !job_adds_in_turn(lane->spec))
            other->delays.held_ns += pace->last_ns - other->pace.began_ns;
    }
    if (pace->last_ns > pace->first_ns)
        journal_note_wait(peer);
}

Pb__Delays *delays_of_peer(struct peer *peer, Pb__Delays *room)
{
    if (!peer->delays.due)
        return NULL;
    tell(&peer->delays, &peer->lane->last, peer->pace.counts.waited_ns, room);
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
void delays_note_ask(struct session *session)
{
    struct shard *shard = session->shard;
    if (!queue_times(shard))
        return;
    struct delays *delays = &session->watch.delays;
    uint64_t next_step = shard->queue.spec->async ? 0 : session->member.next_step;
    const struct arrival *before = &shard->job.last_asks[(next_step + 1) % 2];
    if (before->next_step + 1 == next_step && delays->asked_ns && before->at_ns > delays->asked_ns)
        delays->held_ns += before->at_ns - delays->asked_ns;
    delays->asked_ns = shard->config.now_ns();
    arrive(&shard->job.last_asks[next_step % 2], session->worker, session->name, next_step,
           delays->asked_ns);
    if (delays->held_ns > 0)
        session->watch.held_for = *before;
}

Pb__Delays *delays_of_session(struct session *session, Pb__Delays *room)
{
    struct shard *shard = session->shard;
    struct watch *watch = &session->watch;
    if (!queue_times(shard))
        return NULL;
    if (shard->queue.spec->async) {
        watch->held_for = shard->job.last_asks[0];
        watch->delays.held_ns = watch->held_for.at_ns - watch->delays.asked_ns;
    }
    return tell(&watch->delays, &watch->held_for, watch->counts.waited_ns, room);
}
