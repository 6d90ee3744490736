/* The job of a seed, and its operator, who does only what the messages ask of a user: start what is
 * down, add workers that are waited for, and use --restart when nothing is left to go on from. */
#include <stdio.h>

#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "tests/sim/model.h"

#define ROUND_US (300 * MS)

/* After the last fault, the job has this many timeouts and seconds to end, and a second for each
 * step or sample of its length. */
#define PATIENCE_TIMEOUTS 10
#define PATIENCE_S 60

struct hire {
    struct timer timer;
    struct habits habits;
};

static struct layout layouts[SIM_SHARDS + 1];
static struct timer rounds;
static uint32_t hires, encores, idle_rounds;

/* ---- The job */

static Pb__Variable *choose_variable(uint32_t index, uint32_t most_chunks)
{
    static char *const names[SIM_VARIABLES] = {"a", "b", "c", "d", "e", "f"};
    Pb__Variable *variable = sim_alloc(sizeof *variable);
    pb__variable__init(variable);
    variable->name = names[index];
    variable->kind =
        index == 0 || !one_in(3) ? VARIABLE_TRAINED : one_of(VARIABLE_AVERAGED, VARIABLE_FROZEN);
    variable->group = (uint32_t)below(SIM_GROUPS);
    variable->n_shape = 1;
    variable->shape = sim_alloc(sizeof *variable->shape);
    *variable->shape = SIM_CHUNK_ELEMENTS * below(most_chunks) +
                       (one_in(3) ? SIM_CHUNK_ELEMENTS : between(3, one_of(8, 31)));
    return variable;
}

static Pb__Optimizer *choose_optimizer(void)
{
    Pb__Optimizer *optimizer = sim_alloc(sizeof *optimizer);
    pb__optimizer__init(optimizer);
    optimizer->kind =
        one_in(3) ? one_of(OPTIMIZER_ADAM, OPTIMIZER_RMSPROP, OPTIMIZER_ADAGRAD) : OPTIMIZER_SGD;
    optimizer->momentum = optimizer->kind <= OPTIMIZER_RMSPROP && one_in(2) ? 0.5 : 0;
    optimizer->initial_sum = optimizer->kind == OPTIMIZER_ADAGRAD && one_in(2) ? 0.25 : 0;
    optimizer->alpha = optimizer->beta1 = optimizer->beta2 = optimizer->rate_decay = 0.9;
    optimizer->epsilon = 1e-8;
    optimizer->n_weight_decays = SIM_GROUPS;
    optimizer->weight_decays = sim_alloc(SIM_GROUPS * sizeof(double));
    for (uint32_t i = 0; i < SIM_GROUPS; i++)
        optimizer->weight_decays[i] = one_in(2) ? 0.125 : 0;
    return optimizer;
}

static void choose_job(bool small)
{
    Pb__Job *spec = &world.spec;
    bool crowded = world.crew > 16;
    pb__job__init(spec);
    spec->n_variables = between(1, small || crowded ? 3 : one_of(2, 3, SIM_VARIABLES));
    spec->variables = sim_alloc(spec->n_variables * sizeof *spec->variables);
    for (uint32_t i = 0; i < spec->n_variables; i++)
        spec->variables[i] = choose_variable(i, one_of(1, 2, SIM_CHUNKS / SIM_VARIABLES));
    spec->n_optimizers = one_of(1, SIM_GROUPS);
    spec->optimizers = sim_alloc(spec->n_optimizers * sizeof(Pb__Optimizer *));
    for (uint32_t i = 0; i < spec->n_optimizers; i++)
        spec->optimizers[i] = choose_optimizer();
    spec->wire = one_in(3);
    spec->async = one_in(3);
    if (spec->async)
        spec->max_staleness = one_of(0, 1, 2, 4);
    else if (one_in(3))
        spec->aggregate = (uint32_t)between(1, world.crew);
    else
        spec->deterministic = one_in(3);
    uint64_t steps = between(2, small || crowded ? 5 : 14);
    if (one_in(3))
        spec->total_samples = steps * world.crew * 2 + below(5);
    else if (small || !one_in(4))
        spec->steps = steps * (spec->async ? world.crew : 1);
}

static void choose_cluster(bool small)
{
    world.timeout_ms = one_of(400, 400, 1000, 4000, 12000);
    world.checkpoints = one_in(2);
    world.checkpoint_steps = one_of(0, 1, 2, 3, 5);
    world.checkpoint_ms = one_of(0, 0, 20);
    world.named_folder = one_in(2);
    world.shared_folder = one_in(4);
    world.exit_when_done = one_in(4);
    world.latency_us = one_of(20, 200, 2000);
    world.compute_us = one_of(20, 500, 5000);
    world.disk_us = one_of(100, 5000, 100000);
    world.buffer_bytes = small ? one_of(200, 1000) : one_of(48, 200, 200, 1000, 1000, 1000);
    world.split_odds = one_of(0, 3, 10);
    world.mapped_odds = one_of(0, 0, 1, 2);
    world.abstain_odds = one_of(0, 0, 2, 10);
    world.infinite_odds = one_of(0, 0, 4, 30);
    world.own_rate_odds = one_of(0, 3);
    world.errand_odds = world.seed % 2 ? 4 : 0;
}

void scenario_set_shards(uint32_t count)
{
    struct error error;
    if (!layouts[count].chunks && layout_init(&layouts[count], &world.spec, count, &error) < 0)
        sim_fail("%s", error.text);
    if (layouts[count].chunk_elements != SIM_CHUNK_ELEMENTS)
        sim_fail("the layout was built without the simulation's grain");
    world.layout = &layouts[count];
    world.shard_count = count;
    for (uint32_t i = 0; i < count; i++)
        timer_arm(&world.revivals[i], below(one_in(8) ? 200 * MS : MS));
}

/* ---- The operator */

struct habits scenario_habits(void)
{
    bool endless = !world.spec.steps && !world.spec.total_samples;
    return (struct habits){.quota = endless || one_in(8) ? (uint32_t)between(1, 8) : 0};
}

static void on_hire(struct timer *timer)
{
    hires--;
    if (world.trainer_count < SIM_TRAINERS)
        trainer_start(CONTAINER_OF(timer, struct hire, timer)->habits);
}

void scenario_hire(struct habits habits, uint64_t delay_us)
{
    struct hire *hire = sim_alloc(sizeof *hire);
    *hire = (struct hire){{.fire = on_hire}, habits};
    hires++;
    timer_arm(&hire->timer, delay_us);
}

static void on_revival(struct timer *timer)
{
    uint32_t index = (uint32_t)(timer - world.revivals);
    if (index < world.shard_count && !world.servers[index])
        server_start(index);
}

void scenario_judge_refusal(const struct client *client, int code, const char *reason)
{
    bool hopeless = strstr(reason, "no checkpoint is whole") &&
                    (!disk_newest(0, world.now_us).job || model_job_count() > 1);
    if (code == LW_EUNSTORED || strstr(reason, "not stored yet")) {
        require(world.harmed || (code != LW_EUNSTORED && !world.checkpoints), "%s fails: %s",
                client->config.name, reason);
        world.needs_restart |= code != LW_EUNSTORED && one_in(2);
        return;
    }
    bool replaced =
        (strstr(reason, "another job than") || strstr(reason, "lost their job while")) &&
        model_job_count() > 1;
    require(code == LW_EBROKEN ? world.infinite_odds > 0
                               : code == LW_EREFUSED && (hopeless || replaced),
            "%s fails: %s", client->config.name, reason);
    world.needs_restart |= !client->member.joined;
    world.left_early |= code == LW_EBROKEN;
}

/* Whether it waits, rightly, for values that nobody has. */
static bool is_stranded(const struct client *client)
{
    if (client->joining.plan.verdict != PLAN_WAIT || client->member.phase > PHASE_PAUSED ||
        !strstr(client->joining.plan.reason.text, "has lost its values"))
        return false;
    require(world.harmed, "a shard has lost its values without a fault");
    return true;
}

static void start_anew(void)
{
    struct habits habits = scenario_habits();
    habits.restart = world.needs_restart;
    world.needs_restart = false;
    scenario_hire(habits, 0);
}

static bool any_shard_is(Pb__Phase phase)
{
    for (uint32_t i = 0; i < world.shard_count; i++) {
        const struct job_parts *shard = server_job(world.servers[i]);
        if (shard && shard->generation.phase == phase)
            return true;
    }
    return false;
}

/* What the messages ask of a user whose result is not stored. */
static void store_result(void)
{
    for (uint32_t i = 0; i < world.shard_count; i++) {
        const struct job_parts *shard = server_job(world.servers[i]);
        if (!shard || shard->generation.phase != PB__PHASE__ENDED ||
            !ending_is_held_up(&shard->ending))
            continue;
        require(world.harmed || !world.checkpoints, "shard %u keeps a job that is in its file", i);
        if (one_in(8))
            console_store(shard->generation.reached);
    }
}

static void tend_empty_job(void)
{
    store_result();
    bool ending = any_shard_is(PB__PHASE__ENDED), held = ending || any_shard_is(PB__PHASE__READY);
    if (!world.ended) {
        start_anew();
    } else if (encores > 0) {
        encores--;
        world.ended = false;
        world.spec.steps += world.spec.steps && !held ? 3 : 0;
        start_anew();
    } else {
        /* A shard may have missed the end, or hold a later job that was left. */
        world.over = !ending && (!held || world.harmed || world.left_early);
    }
}

static void on_round(struct timer *timer)
{
    timer_arm(timer, ROUND_US);
    uint32_t workers = 0, stranded = 0;
    for (uint32_t i = 0; i < world.trainer_count; i++) {
        const struct client *client = trainer_client(world.trainers[i]);
        trainer_check_wait(world.trainers[i]);
        workers += !client->config.observer;
        stranded += is_stranded(client);
    }
    uint64_t patience_s = PATIENCE_S + world.spec.steps + world.spec.total_samples;
    if (world.now_us >
        world.calm_us + (PATIENCE_TIMEOUTS * (uint64_t)world.timeout_ms + patience_s * 1000) * MS) {
        require(false, "the job does not end");
        world.over = true;
    }
    if (hires > 0)
        return;
    const struct job_parts *first = server_job(world.servers[0]);
    uint32_t missing = first && first->roster.queue && workers <= first->roster.queue->member_count
                           ? queue_missing(first->roster.queue, first->env.clock->now_ms)
                           : 0;
    idle_rounds = missing > 0 || (workers > 0 && stranded == workers) ? idle_rounds + 1 : 0;
    world.needs_restart |= stranded > 0 && idle_rounds > 3;
    for (uint32_t i = 0; idle_rounds > 3 && i < max_u64(missing, 1); i++)
        start_anew();
    /* An observer that came too late waits for the next job, or watches one that was left. */
    for (uint32_t i = 0; workers == 0 && world.ended && i < world.trainer_count; i++) {
        const struct client *client = trainer_client(world.trainers[i]);
        if (world.harmed || !client->member.joined ||
            (first && first->generation.phase == PB__PHASE__READY))
            trainer_dismiss(world.trainers[i]);
    }
    if (workers == 0)
        tend_empty_job();
    world.over &= world.trainer_count == 0 || world.unchecked;
}

/* ---- A seed */

void scenario_begin(uint64_t seed, bool small)
{
    clock_start(seed);
    model_start();
    world.crew = small          ? one_of(1, 2, 3)
                 : one_in(1000) ? one_of(64, 128, 256)
                 : one_in(50)   ? (uint32_t)between(6, 24)
                                : one_of(1, 2, 2, 3, 3, 4, 5);
    uint32_t shards = small                              ? one_of(1, 2)
                      : one_in(world.crew > 32 ? 2 : 30) ? (uint32_t)between(4, SIM_SHARDS)
                                                         : one_of(1, 2, 2, 2, 3);
    choose_job(small);
    choose_cluster(small);
    for (uint32_t i = 0; i < SIM_SHARDS; i++)
        world.revivals[i].fire = on_revival;
    scenario_set_shards(shards);
    if (!small)
        faults_choose();
    hires = idle_rounds = 0;
    encores = !small && one_in(4);
    uint32_t quorum = world.crew > 16 || !one_in(3) ? world.crew : 0;
    for (uint32_t i = 0; i < world.crew; i++) {
        struct habits habits = scenario_habits();
        habits.quorum = quorum;
        habits.quota = small && i == 0 ? 0 : habits.quota;
        scenario_hire(habits, below(10 * (uint64_t)world.latency_us));
    }
    rounds = (struct timer){.fire = on_round};
    timer_arm(&rounds, ROUND_US);
    const Pb__Job *spec = &world.spec;
    trace("seed %" PRIu64 ": %u workers, %u shards, %u chunks, %s%s%s, aggregate %u, staleness %u, "
          "%" PRIu64 " steps, %" PRIu64 " samples, timeout %u ms%s%s",
          seed, world.crew, shards, world.layout->chunk_count, spec->async ? "async" : "sync",
          spec->deterministic ? ", deterministic" : "", spec->wire ? ", bf16" : "", spec->aggregate,
          spec->max_staleness, spec->steps, spec->total_samples, world.timeout_ms,
          !world.checkpoints   ? ""
          : world.named_folder ? ", checkpoints"
                               : ", default checkpoints",
          world.shared_folder ? ", one folder" : "");
}

bool scenario_advance(void)
{
    clock_advance();
    faults_consider();
    return !world.over;
}

void scenario_end(void)
{
    console_kill();
    while (world.trainer_count > 0)
        trainer_kill(world.trainers[0], false);
    for (uint32_t i = 0; i < SIM_SHARDS; i++) {
        if (world.servers[i])
            server_kill(world.servers[i], false, 0);
    }
    for (size_t i = 0; i < COUNT_OF(layouts); i++)
        layout_free(&layouts[i]);
    model_stop();
    disk_free();
    clock_stop();
}
