#include "psd/lane/lane_state.h"

void pace_init(struct lane *lane)
{
    for (uint32_t i = lane->slot_count; i-- > 0;) {
        if (lane->slots[i].version != NEVER) {
            lane->pace.pushable++;
            lane->pace.probe = &lane->slots[i];
        }
    }
}

/* Whether the step can close without some of its roster. Whom it waits for is then known only
 * afterwards. */
static bool has_backups(const struct lane *lane, uint64_t step)
{
    uint32_t rostered = 0;
    for (uint32_t i = 0; lane->spec->aggregate && i < lane->peer_count; i++)
        rostered += lane->peers[i]->first_step <= step;
    return rostered > lane->spec->aggregate;
}

bool pace_owes_newest_step(const struct peer *peer)
{
    uint64_t next_step = peer->lane->pace.next_step;
    return peer->first_step < next_step && peer->pace.next_step < next_step;
}

static void charge(struct peer *peer, uint64_t now_ns)
{
    const struct lane *lane = peer->lane;
    bool awake = now_ns - max_u64(lane->pace.first_ns, lane->pace.caught_up_ns) < STANDSTILL_NS;
    if (awake && !spec_adds_in_turn(lane->spec))
        peer->pace.counts.waited_ns += now_ns - max_u64(lane->pace.first_ns, peer->pace.charged_ns);
    peer->pace.charged_ns = now_ns;
}

/* Those who delivered the step before could go on only when its last gradient had come. */
static void open_deliveries(struct lane *lane, uint64_t step, uint64_t now_ns)
{
    for (uint32_t i = 0; i < lane->peer_count; i++) {
        struct peer_pace *pace = &lane->peers[i]->pace;
        if (pace->in_time && pace->next_step == lane->pace.next_step)
            pace->began_ns = lane->pace.last_ns;
    }
    lane->pace.next_step = step + 1;
    lane->pace.deliveries = 0;
    lane->pace.first_ns = now_ns;
}

static void deliver(struct peer *peer, uint64_t step)
{
    struct lane *lane = peer->lane;
    struct peer_pace *pace = &peer->pace;
    uint64_t now_ns = lane->config.now_ns();
    bool backups = has_backups(lane, step), counts = pace->pushes > 0 || !backups;
    if (counts && step >= lane->pace.next_step)
        open_deliveries(lane, step, now_ns);
    pace->in_time = counts && step + 1 == lane->pace.next_step &&
                    (!backups || lane->pace.deliveries < lane->spec->aggregate);
    if (pace->in_time) {
        charge(peer, now_ns);
        lane->pace.deliveries++;
        lane->pace.last_ns = now_ns;
        pace->counts.steps++;
    }
    if (counts && pace->began_ns) {
        pace->counts.timed_steps++;
        pace->counts.step_ns += now_ns - pace->began_ns;
    }
    pace->began_ns = now_ns;
    pace->next_step = step + 1;
    pace->pushes = 0;
    if (pace->in_time)
        delays_note_delivery(peer, false);
    else
        peer->delays.due = true;
}

static uint64_t updates_of(const struct lane *lane, const struct slot *slot)
{
    return lane->config.live->updates[slot->chunk->shard_index];
}

void pace_note_push(struct peer *peer, const struct slot *slot, size_t size_bytes)
{
    struct lane *lane = peer->lane;
    struct peer_pace *pace = &peer->pace;
    pace->counts.traffic.gradient_bytes += size_bytes;
    lane->pace.traffic.gradient_bytes += size_bytes;
    if (slot == lane->pace.probe) {
        peer->delays.due |= lane->spec->async;
        pace->counts.probes++;
        pace->counts.stale_updates += updates_of(lane, slot) - pace->seen_updates;
    }
    if (!lane->spec->async && ++pace->pushes == lane->pace.pushable)
        deliver(peer, peer->floor);
}

void pace_note_value(struct peer *peer, const struct slot *slot, size_t size_bytes)
{
    struct lane *lane = peer->lane;
    peer->pace.counts.traffic.value_bytes += size_bytes;
    lane->pace.traffic.value_bytes += size_bytes;
    if (slot == lane->pace.probe)
        peer->pace.seen_updates = updates_of(lane, slot);
}

void pace_note_floor(struct peer *peer, uint64_t floor)
{
    if (floor == peer->floor)
        return;
    if (peer->pace.pushes > 0)
        deliver(peer, peer->floor);
    else if (floor > peer->first_step && floor > peer->pace.next_step && peer->lane->pace.probe)
        deliver(peer, floor - 1);
}

void pace_note_going(struct peer *peer)
{
    struct lane *lane = peer->lane;
    if (pace_owes_newest_step(peer) && !has_backups(lane, lane->pace.next_step - 1)) {
        lane->pace.last_ns = lane->config.now_ns();
        charge(peer, lane->pace.last_ns);
        delays_note_delivery(peer, true);
    }
}

void pace_catch_up(struct lane *lane)
{
    uint64_t now_ns = lane->config.now_ns();
    bool certain = lane->pace.next_step > 0 && !has_backups(lane, lane->pace.next_step - 1);
    for (uint32_t i = 0; certain && i < lane->peer_count; i++) {
        if (pace_owes_newest_step(lane->peers[i]))
            charge(lane->peers[i], now_ns);
    }
    lane->pace.caught_up_ns = now_ns;
}
