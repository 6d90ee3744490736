/* What goes wrong with a set, and what its operator changes. Each seed allows a few kinds. They
 * strike after random numbers of events, and often while the set deals with the last. */
#include "libworker/core/client_state.h"
#include "tests/sim/sets/sets.h"

#define KILL_LIMIT_US (1000 * MS)

/* Around the timeout, or far to either side of it. */
static uint64_t choose_duration_us(void)
{
    uint64_t duration_us = below(world.timeout_ms * MS * one_of(1, 10, 30, 30, 60) / 20);
    world.calm_us = max_u64(world.calm_us, world.now_us + duration_us);
    return duration_us;
}

static void harm_all(void)
{
    EACH_JOB()
        focus->harmed = true;
}

static uint32_t count_servers(void)
{
    uint32_t count = 0;
    EACH_SERVER(server)
    count++;
    return count;
}

/* Harms the jobs that have a worker on one of those hosts, and with `kills` ends these. */
static void reach_workers(uint32_t hosts, bool kills, bool silently)
{
    EACH_JOB() {
        for (uint32_t i = focus->trainer_count; i-- > 0;) {
            if (!(hosts >> trainer_process(focus->trainers[i])->host & 1))
                continue;
            focus->harmed = true;
            if (kills)
                trainer_kill(focus->trainers[i], silently);
        }
    }
}

void mishaps_switch_off(uint32_t hosts)
{
    reach_workers(hosts, true, true);
    EACH_SERVER(server)
    {
        if (hosts >> server->process.host & 1)
            member_kill(server, true);
    }
}

/* Only where nothing else takes long: the wires are fast, and the set is whole and may go on. */
static void time_the_loss(bool was_settled, bool silently)
{
    if (!was_settled || world.latency_us > 200 || world.buffer_bytes < 1000 ||
        world.compute_us > 500 || world.disk_us > 5000 || world.calm_us > world.now_us ||
        cluster.cut_off || (silently && charters_need_operator()))
        return;
    EACH_JOB() {
        if (focus->steady && focus->counted && !focus->ended && world.now_us > cluster.paused_us)
            focus->stall = (struct stall){
                world.now_us, KILL_LIMIT_US + (silently ? world.timeout_ms * MS * 3 / 2 : 0),
                3 * focus->crew, silently};
    }
}

/* ---- Each gets a random shard and worker, and returns whether it could strike. */

static bool kill_for_good(struct server *server, struct trainer *trainer UNUSED)
{
    bool silently = one_in(3), settled = charters_are_settled(), with_workers = one_in(3);
    if (count_servers() < 2)
        return false;
    trace("FAULT: %s is killed for good%s%s", server->process.name, silently ? ", in silence" : "",
          with_workers ? ", with the workers of its host" : "");
    member_kill(server, silently);
    folder_lose(server->index);
    reach_workers((uint32_t)with_workers << server->process.host, true, silently);
    time_the_loss(settled, silently);
    return true;
}

static bool kill_shard(struct server *server, struct trainer *trainer UNUSED)
{
    trace("FAULT: %s is killed, and will start again", server->process.name);
    member_kill(server, one_in(4));
    member_start_later(server->index, one_in(3) ? below(MS) : choose_duration_us());
    return true;
}

/* A worker may give up on a shard that its set does not. */
static bool freeze_shard(struct server *server, struct trainer *trainer UNUSED)
{
    uint64_t duration_us = choose_duration_us();
    trace("FAULT: %s freezes for %" PRIu64 " ms", server->process.name, duration_us / MS);
    if (duration_us > world.timeout_ms * MS / 8 || server->process.thaw_us > world.now_us)
        harm_all();
    server->process.thaw_us = max_u64(server->process.thaw_us, world.now_us + duration_us);
    return true;
}

static bool partition(struct server *server, struct trainer *trainer UNUSED)
{
    uint32_t side = 1U << server->process.host;
    side |= one_in(2) ? (uint32_t)below(1U << cluster.host_count) : 0;
    side |= one_in(8) ? 1U << SIM_SHARDS : 0;
    unsigned ways = one_of(1, 2, 3, 3);
    bool heals = cluster.cut_off || !one_in(3), only_shards = one_in(4);
    uint64_t until_us = heals ? world.now_us + choose_duration_us() : FOREVER;
    trace("FAULT: hosts %#x are cut off%s%s, for %" PRId64 " ms", side,
          (const char *[]){"", " on the way out", " on the way in", ""}[ways],
          only_shards ? " from the other shards' hosts" : "",
          heals ? (int64_t)((until_us - world.now_us) / MS) : -1);
    uint32_t hosts = only_shards ? SIM_SHARDS : SIM_HOSTS - 1;
    for (uint32_t i = 0; i < hosts * hosts; i++) {
        uint32_t from = i / hosts, to = i % hosts;
        uint64_t *cut = &cluster.cuts_until_us[from][to];
        if ((side >> from ^ side >> to) & 1 && ways & (side >> from & 1 ? 1 : 2))
            *cut = max_u64(*cut, until_us);
    }
    if (!heals) {
        cluster.cut_off = side;
        cluster.cut_off_until_us = world.now_us + between(2, 5) * world.timeout_ms * MS;
        world.calm_us = max_u64(world.calm_us, cluster.cut_off_until_us);
    }
    sim_cases[CASE_ONE_WAY] += ways != 3;
    harm_all();
    return true;
}

static bool cut_between_shards(struct server *server, struct trainer *trainer UNUSED)
{
    bool silently = one_in(2);
    trace("FAULT: a connection between %s and another shard is %s", server->process.name,
          silently ? "forgotten" : "reset");
    world.between_shards = true;
    (silently ? wire_forget_one : wire_reset_one)(&server->process);
    world.between_shards = false;
    world.calm_us = max_u64(world.calm_us, world.now_us + world.timeout_ms * MS * silently);
    return true;
}

static bool cut_connection(struct server *server UNUSED, struct trainer *trainer)
{
    bool silently = one_in(3);
    trace("FAULT: a connection of %s is %s", trainer_process(trainer)->name,
          silently ? "forgotten" : "reset");
    focus->harmed = true;
    (silently ? wire_forget_one : wire_reset_one)(trainer_process(trainer));
    return true;
}

static bool add_shard(struct server *server UNUSED, struct trainer *trainer UNUSED)
{
    uint32_t index = world.shard_count;
    while (index < SIM_SHARDS && cluster.sites[index].used)
        index++;
    if (index == SIM_SHARDS || count_servers() > 4)
        return false;
    sim_cases[CASE_JOIN]++;
    member_start(index);
    return true;
}

static bool drain(struct server *server, struct trainer *trainer UNUSED)
{
    uint32_t staying = 0;
    EACH_SERVER(other)
    staying += !cluster.sites[other->index].leaving;
    if (staying < 2 || !cluster.charter)
        return false;
    trace("FAULT: %s is to drain", server->process.name);
    admin_ask(server, true, "");
    return true;
}

static void send_sigterm(struct server *server, bool returns)
{
    if (server->process.thaw_us > world.now_us || cluster.sites[server->index].leaving)
        return;
    trace("FAULT: %s gets SIGTERM", server->process.name);
    /* Without anybody to drain to, it ends its jobs' steps before it exits. */
    if (cluster.copies < 2 || count_servers() < 2 || !charters_are_settled())
        harm_all();
    cluster.sites[server->index].leaving = true;
    cluster.sites[server->index].signalled = true;
    cluster.sites[server->index].returns = returns;
    server_terminate(server);
}

static bool terminate_shard(struct server *server, struct trainer *trainer UNUSED)
{
    send_sigterm(server, one_in(2));
    return true;
}

static bool terminate_all(struct server *server UNUSED, struct trainer *trainer UNUSED)
{
    harm_all();
    EACH_SERVER(each)
    send_sigterm(each, cluster.sites[each->index].founder);
    return true;
}

static bool kill_all(struct server *server, struct trainer *trainer UNUSED)
{
    trace("FAULT: all shards are killed, and %s loses its disk", server->process.name);
    EACH_SERVER(each)
    {
        member_kill(each, false);
        if (cluster.sites[each->index].founder)
            member_start_later(each->index, choose_duration_us());
    }
    folder_lose(server->index);
    reach_workers(one_in(2) ? UINT32_MAX : 0, true, false);
    return true;
}

static bool add_worker(struct server *server UNUSED, struct trainer *trainer UNUSED)
{
    struct habits habits = operator_habits();
    habits.observer = one_in(4);
    if (focus->trainer_count >= SIM_RANKS)
        return false;
    focus->steady = false;
    operator_hire(habits, 0);
    return true;
}

static bool dismiss_worker(struct server *server UNUSED, struct trainer *trainer)
{
    trace("FAULT: %s is dismissed", trainer_process(trainer)->name);
    focus->harmed = true;
    trainer_dismiss(trainer);
    return true;
}

static bool kill_worker(struct server *server UNUSED, struct trainer *trainer)
{
    trace("FAULT: %s is killed", trainer_process(trainer)->name);
    focus->harmed = true;
    trainer_kill(trainer, one_in(4));
    if (one_in(2))
        operator_hire(operator_habits(), choose_duration_us());
    return true;
}

static bool freeze_worker(struct server *server UNUSED, struct trainer *trainer)
{
    struct process *process = trainer_process(trainer);
    trace("FAULT: %s freezes", process->name);
    focus->harmed = true;
    process->thaw_us = max_u64(process->thaw_us, world.now_us + choose_duration_us());
    return true;
}

/* ---- Striking */

/* The first few may spare the workers. */
#define SPARING_KINDS 7
static bool (*const mishaps[])(struct server *server, struct trainer *trainer) = {
    kill_for_good,   kill_shard,  cut_between_shards, add_shard,     drain,
    terminate_shard, add_worker,  freeze_shard,       partition,     cut_connection,
    dismiss_worker,  kill_worker, freeze_worker,      terminate_all, kill_all,
};

void mishaps_choose(void)
{
    uint32_t all = (1U << (one_in(2)   ? SPARING_KINDS
                           : one_in(4) ? COUNT_OF(mishaps)
                                       : COUNT_OF(mishaps) - 2)) -
                   1;
    do
        world.fault_kinds = (uint32_t)(below(all + 1) & (one_in(2) ? below(all + 1) : all));
    while (world.fault_kinds == 0);
    world.fault_kinds |= one_in(2) ? 1 : 0;
    world.fault_kinds |= one_in(6) ? 1U << 8 : 0; /* partitions */
    world.faults_left = one_of(0, 1, 1, 2, 2, 3, 3, 4, 6);
    cluster.patient = !one_in(3);
    world.fault_gap = one_of(30, 60, 150) * world.workers * world.shard_count;
    world.relapse_odds = one_of(0, 0, 10, 30, 100);
    cluster.weak_moment =
        one_of(CASE_IN_VOTE, CASE_IN_TAKE_OVER, CASE_IN_BUILD, CASE_IN_HALT, CASE_IN_COMMIT);
    world.events_to_fault = (uint32_t)below(2 * (uint64_t)world.fault_gap);
}

static bool strike(void)
{
    struct server *server = world.servers[below(SIM_SHARDS)];
    for (uint32_t i = 0; i < 4 * SIM_SHARDS && !server; i++)
        server = world.servers[below(SIM_SHARDS)];
    uint64_t kind = 0;
    do
        kind = below(COUNT_OF(mishaps));
    while (!(world.fault_kinds >> kind & 1));
    if (!server || focus->trainer_count == 0)
        return false;
    struct trainer *trainer = focus->trainers[below(focus->trainer_count)];
    EACH_JOB()
        focus->stall.turns = 0;
    if (!mishaps[kind](server, trainer))
        return false;
    /* One that was draining for a signal may now have to exit with what it has. */
    EACH_SERVER(each)
    {
        if (each != server && member_is_leaving(each) && cluster.sites[each->index].signalled)
            harm_all();
    }
    cluster.struck_us = world.now_us;
    world.calm_us = max_u64(world.calm_us, world.now_us);
    return true;
}

static bool is_running(void)
{
    bool running = charters_are_settled() && focus->counted;
    for (uint32_t i = 0; i < focus->trainer_count; i++)
        running &= trainer_client(focus->trainers[i])->member.phase == PHASE_RUNNING;
    return running;
}

void mishaps_strike(uint32_t kind)
{
    world.fault_kinds = 1U << kind % COUNT_OF(mishaps);
    strike();
}

/* Those who were cut off come back, and the only one who knows how a vote has ended is cut off. */
static void shift_partition(uint32_t host)
{
    bool is_cut = false;
    for (uint32_t i = 0; i < SIM_HOSTS; i++)
        is_cut |= cluster.cuts_until_us[host][i] > world.now_us;
    if (!is_cut || cluster.cut_off || one_in(2))
        return;
    uint64_t until_us = world.now_us + 3 * (uint64_t)world.timeout_ms * MS;
    trace("FAULT: the partition shifts to host %u", host);
    memset(cluster.cuts_until_us, 0, sizeof cluster.cuts_until_us);
    for (uint32_t i = 0; i < SIM_HOSTS - 1; i++)
        cluster.cuts_until_us[host][i] = cluster.cuts_until_us[i][host] = i == host ? 0 : until_us;
    world.calm_us = max_u64(world.calm_us, until_us);
    harm_all();
}

void mishaps_consider(void)
{
    if (cluster.pioneer)
        shift_partition(cluster.pioneer - 1);
    cluster.pioneer = 0;
    if (world.faults_left == 0)
        return;
    focus = &world.jobs[below(world.job_count)];
    bool relapse =
        cluster.struck_us && one_in(world.relapse_odds) && charters_moment() == cluster.weak_moment;
    if (!relapse && world.events_to_fault-- > 0)
        return;
    world.events_to_fault = (uint32_t)below(one_in(3) ? world.fault_gap / 8 : world.fault_gap);
    /* A set that has been stuck for long gets its faults all the same. */
    if (!relapse && cluster.patient && !is_running() &&
        world.now_us < world.calm_us + (8 * world.timeout_ms + 3000) * MS)
        return;
    enum sim_case moment = charters_moment();
    bool struck = strike();
    world.faults_left -= struck || one_in(4);
    if (struck && moment != CASE_COUNT)
        sim_cases[moment]++;
}
