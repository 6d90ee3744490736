/* What goes wrong. Each seed allows a few kinds, and strikes after random numbers of events, often
 * again while the last fault is being recovered from. */
#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "tests/sim/sim.h"

/* Around the timeout, or far to either side of it. */
static uint64_t choose_duration_us(void)
{
    uint64_t duration_us = below(world.timeout_ms * MS * one_of(1, 1, 10, 30, 60) / 20);
    world.calm_us = max_u64(world.calm_us, world.now_us + duration_us);
    return duration_us;
}

static void mark_harmed(void)
{
    focus->harmed = true;
    focus->owed_step = 0;
}

/* A worker's fault harms its own job, and a shard's all of them. */
static void harm(const char *what, const struct process *process)
{
    trace("FAULT: %s %s", process ? process->name : "everything", what);
    EACH_JOB() {
        if (!process || !process->job || process->job == focus)
            mark_harmed();
    }
    sim_cases[CASE_FAULT]++;
}

static void harm_disks(void)
{
    EACH_JOB()
        focus->disk_harmed = true;
}

static void freeze(struct process *process)
{
    harm("freezes", process);
    process->thaw_us = max_u64(process->thaw_us, world.now_us + choose_duration_us());
}

/* ---- Each gets a random worker and shard. The first few do no harm. */

static void join(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    struct habits habits = operator_habits();
    habits.observer = one_in(4);
    operator_hire(habits, 0);
}

static void dismiss(struct trainer *trainer, struct server *server UNUSED)
{
    trace("%s is dismissed", trainer_process(trainer)->name);
    trainer_dismiss(trainer);
}

static void ask_for_values(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    console_start(world.checkpoints && one_in(2) ? CONSOLE_CHECKPOINT : CONSOLE_EXPORT);
}

static void stop(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    harm("stops its job", &focus->operator);
    console_start(CONSOLE_STOP);
}

static void evict(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    harm("evicts a worker", &focus->operator);
    console_start(CONSOLE_EVICT);
}

static void kill_worker(struct trainer *trainer, struct server *server UNUSED)
{
    harm("is killed", trainer_process(trainer));
    trainer_kill(trainer, one_in(4));
    if (one_in(2))
        operator_hire(operator_habits(), choose_duration_us());
}

static void freeze_worker(struct trainer *trainer, struct server *server UNUSED)
{
    freeze(trainer_process(trainer));
}

static void hang_worker(struct trainer *trainer, struct server *server)
{
    uint64_t duration_us = below(3 * sim_step_timeout_ms() * MS);
    world.calm_us = max_u64(world.calm_us, world.now_us + duration_us);
    harm("hangs", trainer_process(trainer));
    trainer_hang(trainer, duration_us);
    if (one_in(4))
        stop(trainer, server);
}

static void cut_off(struct trainer *trainer, struct server *server)
{
    bool from_all = one_in(3);
    uint64_t duration_us = choose_duration_us();
    harm(from_all ? "is cut off" : "is cut off from one shard", trainer_process(trainer));
    for (uint32_t i = 0; i < world.shard_count; i++) {
        if (from_all || i == server->index)
            trainer_cut(trainer, i, duration_us);
    }
}

static void break_connection(struct trainer *trainer, struct server *server UNUSED)
{
    harm("loses a connection", trainer_process(trainer));
    wire_reset_one(trainer_process(trainer));
}

static void forget_connection(struct trainer *trainer, struct server *server UNUSED)
{
    harm("has a connection that a firewall forgets", trainer_process(trainer));
    wire_forget_one(trainer_process(trainer));
}

static void kill_shard(struct trainer *trainer UNUSED, struct server *server)
{
    harm("is killed", &server->process);
    server_kill(server, one_in(4), choose_duration_us());
}

static void freeze_shard(struct trainer *trainer UNUSED, struct server *server)
{
    freeze(&server->process);
}

static void send_sigterm(struct server *server)
{
    harm("gets SIGTERM", &server->process);
    if (server->process.thaw_us <= world.now_us)
        server_terminate(server);
}

/* The steps that every worker has done, if a SIGTERM now must not cost them. */
static uint64_t step_to_keep(void)
{
    const struct job_parts *first = server_job(world.servers[0]);
    if (focus->harmed || focus->ended || !world.checkpoints || !first || !first->roster.queue ||
        first->roster.queue->rostered == 0)
        return 0;
    /* An async worker may be sending one step, computing the next, and hold a third token. */
    uint64_t under_way = focus->spec.async ? 3 * (uint64_t)focus->started : 2;
    return first->roster.queue->next_step - min_u64(first->roster.queue->next_step, under_way);
}

static void note_steps_to_keep(uint64_t *steps)
{
    EACH_JOB()
        steps[focus - world.jobs] = step_to_keep();
}

static void owe(const uint64_t *steps)
{
    EACH_JOB()
        focus->owed_step = steps[focus - world.jobs];
}

static void terminate_shard(struct trainer *trainer UNUSED, struct server *server)
{
    uint64_t steps[SIM_JOBS] = {0};
    note_steps_to_keep(steps);
    send_sigterm(server);
    owe(steps);
}

static void kill_workers(void)
{
    if (focus->over)
        return;
    while (focus->trainer_count > 0)
        trainer_kill(focus->trainers[0], false);
    uint64_t down_us = choose_duration_us();
    for (uint64_t i = between(1, min_u64(focus->crew, 4)); i > 0; i--)
        operator_hire(operator_habits(), down_us + below(20 * MS));
}

void faults_kill_all(void)
{
    harm("is killed", NULL);
    EACH_JOB() {
        console_kill();
        kill_workers();
    }
    for (uint32_t i = 0; i < world.shard_count; i++) {
        if (world.servers[i])
            server_kill(world.servers[i], false, choose_duration_us());
    }
}

static void kill_all(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    faults_kill_all();
    if (one_in(2))
        scenario_set_shards(one_of(1, 2, 3, 5));
}

/* As a batch system ends a job. Some programs die of their signal, wherever they are. */
static void terminate_all(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    uint64_t steps[SIM_JOBS] = {0};
    note_steps_to_keep(steps);
    EACH_JOB() {
        if (one_in(2))
            kill_workers();
        for (uint32_t i = 0; i < focus->trainer_count; i++)
            dismiss(focus->trainers[i], NULL);
    }
    for (uint32_t i = 0; i < world.shard_count; i++) {
        if (world.servers[i])
            send_sigterm(world.servers[i]);
    }
    owe(steps);
}

static void fill_disk(struct trainer *trainer UNUSED, struct server *server)
{
    harm("has a full disk", &server->process);
    harm_disks();
    world.full_until_us[server->index] = world.now_us + choose_duration_us();
}

static void damage_file(struct trainer *trainer, struct server *server)
{
    focus->disk_harmed = true;
    disk_damage_one();
    (one_in(2) ? kill_shard : kill_all)(trainer, server);
}

static void lose_disk(struct trainer *trainer, struct server *server)
{
    kill_shard(trainer, server);
    trace("FAULT: and loses its folder");
    harm_disks();
    EACH_JOB()
        disk_lose_folder(server);
}

static void fail_reads(struct trainer *trainer, struct server *server)
{
    world.unreadable_until_us[server->index] = world.now_us + choose_duration_us();
    kill_shard(trainer, server);
    trace("FAULT: and cannot read its folder for a while");
}

static void restart(struct trainer *trainer UNUSED, struct server *server UNUSED)
{
    harm("restarts its job", &focus->operator);
    if (one_in(2))
        kill_workers();
    struct habits habits = operator_habits();
    habits.restart = true;
    operator_hire(habits, below(20 * MS));
}

/* ---- A frame of one recovery that arrives after the next */

static void delay_frame(enum message_type type, struct server *server)
{
    if (!world.straggler.socket)
        world.straggler.awaited = world.delay.type = type;
    kill_shard(NULL, server);
}

static void delay_link(struct trainer *trainer UNUSED, struct server *server)
{
    delay_frame(MESSAGE_LINK, server);
}

static void delay_reset(struct trainer *trainer UNUSED, struct server *server)
{
    delay_frame(MESSAGE_RESET, server);
}

static void on_arrival(struct timer *timer UNUSED)
{
    trace("the delayed frame of %s arrives", world.straggler.sender->name);
    sim_cases[world.delay.type == MESSAGE_LINK ? CASE_LATE_LINK : CASE_LATE_RESET] +=
        world.delay.overtaken;
    wire_release(&world.straggler);
}

/* A Link's generation ends with another shard. A Reset's sender loses the lead. */
static void begin_delay(const struct straggler *straggler)
{
    const struct job_parts *shard = server_job(straggler->receiver);
    uint64_t longest_us = 3 * (uint64_t)world.timeout_ms * MS;
    world.delay =
        (struct delay){.type = world.delay.type,
                       .arrival.fire = on_arrival,
                       .generations = shard->generation.count,
                       .worker = world.delay.type == MESSAGE_LINK ? shard->roster.last_id : 1};
    timer_arm(&world.delay.arrival, longest_us);
    world.calm_us = max_u64(world.calm_us, world.now_us + longest_us);
    harm(world.delay.type == MESSAGE_LINK ? "has a Link delayed" : "has a Reset delayed",
         straggler->sender);
    struct server *other = world.servers[(straggler->receiver->index + 1) % world.shard_count];
    if (world.delay.type == MESSAGE_LINK && other && other != straggler->receiver)
        kill_shard(NULL, other);
    for (uint32_t i = 0; i < focus->trainer_count; i++) {
        if (trainer_process(focus->trainers[i]) == straggler->sender) {
            (one_in(2) ? kill_worker : break_connection)(focus->trainers[i], NULL);
            break;
        }
    }
}

/* The frame arrives when it can do most harm: a Link as its id is given out again, and a Reset in
 * the first steps of the generation that another has begun. */
static void tend_delay(const struct straggler *straggler)
{
    if (!straggler->socket)
        return;
    focus = straggler->sender->job;
    if (!world.delay.arrival.serial)
        begin_delay(straggler);
    if (straggler->receiver->process.dead)
        return;
    const struct job_parts *shard = server_job(straggler->receiver);
    if (world.delay.overtaken || shard->generation.count == world.delay.generations ||
        shard->roster.last_id < world.delay.worker)
        return;
    world.delay.overtaken = true;
    uint64_t steps_us = 40 * (uint64_t)world.latency_us + 10 * (uint64_t)world.compute_us;
    timer_arm(&world.delay.arrival, world.delay.type == MESSAGE_LINK ? 0 : below(steps_us));
}

/* ---- Striking */

static void (*const faults[])(struct trainer *trainer, struct server *server) = {
    join,          dismiss,       ask_for_values,   stop,        lose_disk,    kill_worker,
    freeze_worker, cut_off,       break_connection, kill_shard,  freeze_shard, terminate_shard,
    kill_all,      terminate_all, fill_disk,        damage_file, restart,      forget_connection,
    hang_worker,   fail_reads,    delay_link,       delay_reset, evict,
};

/* Only the seeds with collectives have the last. */
static uint32_t kind_count(void)
{
    return COUNT_OF(faults) - !world.calls;
}

static uint32_t kind_of(void (*fault)(struct trainer *, struct server *))
{
    uint32_t kind = 0;
    while (faults[kind] != fault)
        kind++;
    return 1U << kind;
}

/* Some kinds of seed that chance alone would seldom make. */
static void choose_style(void)
{
    if (world.tables && one_in(6)) { /* rows are dealt anew, under more faults */
        world.faults_left = 6;
        world.fault_kinds = (world.fault_kinds & (uint32_t)below(UINT32_MAX)) | kind_of(kill_all);
        world.checkpoints = world.named_folder = true;
        world.checkpoint_steps = 1;
        focus->spec.steps *= 2;
        focus->spec.total_samples *= 2;
    } else if (one_in(10)) {
        world.faults_left = 1;
        world.fault_kinds = kind_of(one_in(5) ? terminate_shard : terminate_all);
        world.checkpoints = world.named_folder = true;
    } else if (one_in(15) && focus->crew <= 16) {
        world.faults_left = 30;
        focus->spec.steps *= 3;
        focus->spec.total_samples *= 3;
    }
}

void faults_choose(void)
{
    uint32_t all = (1U << kind_count()) - 1;
    do
        world.fault_kinds = (uint32_t)(below(all + 1) & (one_in(2) ? below(all + 1) : all));
    while (world.fault_kinds == 0);
    world.fault_kinds =
        one_in(5) ? kind_of(join) | kind_of(dismiss) | kind_of(ask_for_values) : world.fault_kinds;
    world.faults_left = one_of(0, 1, 2, 3, 4, 6, 8, 12);
    choose_style();
    world.fault_gap = one_of(30, 60, 150) * world.workers * world.shard_count;
    world.relapse_odds = one_of(0, 10, 40) * world.shard_count;
    world.events_to_fault = (uint32_t)below(2 * (uint64_t)world.fault_gap);
}

static bool is_recovering(void)
{
    for (uint32_t i = 0; focus->harmed && i < focus->trainer_count; i++) {
        const struct client *client = trainer_client(focus->trainers[i]);
        if (client->member.phase >= PHASE_FETCHING && client->member.phase < PHASE_RUNNING &&
            client->joining.plan.verdict == PLAN_RESET)
            return true;
    }
    return false;
}

bool faults_strike(uint64_t kind)
{
    struct server *server = world.servers[below(world.shard_count)];
    if (!server || focus->trainer_count == 0)
        return false;
    world.calm_us = max_u64(world.calm_us, world.now_us);
    faults[kind % kind_count()](focus->trainers[below(focus->trainer_count)], server);
    return true;
}

void faults_consider(void)
{
    tend_delay(&world.straggler);
    focus = &world.jobs[below(world.job_count)];
    if (world.faults_left == 0 ||
        (world.events_to_fault-- > 0 && !(one_in(world.relapse_odds) && is_recovering())))
        return;
    world.events_to_fault = (uint32_t)below(one_in(3) ? world.fault_gap / 8 : world.fault_gap);
    uint64_t kind = 0;
    do
        kind = below(kind_count());
    while (!(world.fault_kinds >> kind & 1));
    world.faults_left -= faults_strike(kind);
}
