#include "psd/lane/lane_state.h"

#include <stdio.h>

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
           !spec_adds_in_turn(lane->spec);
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
        uint64_t held_ns = delays_slower_ns(&lane->last, &peer->delays, wait_ns);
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
    arrival_note(&lane->last, peer->id, peer->name, pace->next_step, pace->last_ns,
                 leaves ? UINT64_MAX : peer->delays.own_ns);
    divide_waits(peer);
    if (pace->last_ns > pace->first_ns)
        tracing_note_wait(peer);
}

Pb__Delays *delays_of_peer(struct peer *peer, Pb__Delays *room)
{
    if (!peer->delays.due)
        return NULL;
    delays_tell(&peer->delays, &peer->lane->last, room);
    room->busy_ns = busy_ns(peer->lane) - peer->delays.told_busy_ns;
    peer->delays.told_busy_ns += room->busy_ns;
    return room;
}
