/* The cluster of a seed, and its jobs. */
#include "tests/sim/loops.h"
#include "tests/sim/sets/sets.h"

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
    if (world.sets && *variable->shape % SIM_CHUNK_ELEMENTS < 8) /* so that sums differ */
        *variable->shape = (*variable->shape - 1) / SIM_CHUNK_ELEMENTS * SIM_CHUNK_ELEMENTS +
                           (*variable->shape % SIM_CHUNK_ELEMENTS ? 8 : SIM_CHUNK_ELEMENTS);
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
    Pb__Job *spec = &focus->spec;
    bool crowded = focus->crew > 16;
    pb__job__init(spec);
    spec->n_variables = between(1, small || crowded ? 3 : one_of(2, 3, SIM_VARIABLES));
    spec->variables = sim_alloc(spec->n_variables * sizeof *spec->variables);
    for (uint32_t i = 0; i < spec->n_variables; i++)
        spec->variables[i] = choose_variable(i, one_of(1, 2, SIM_VARIABLE_CHUNKS));
    spec->n_optimizers = one_of(1, SIM_GROUPS);
    spec->optimizers = sim_alloc(spec->n_optimizers * sizeof(Pb__Optimizer *));
    for (uint32_t i = 0; i < spec->n_optimizers; i++)
        spec->optimizers[i] = choose_optimizer();
    spec->wire = !one_in(3) ? WIRE_FP32 : world.sets || world.seed / 2 % 2 ? WIRE_BF16 : WIRE_INT8;
    for (uint32_t i = 0; spec->wire == WIRE_INT8 && i < spec->n_variables; i++)
        *spec->variables[i]->shape +=
            *spec->variables[i]->shape % SIM_CHUNK_ELEMENTS == SERIAL_DIGITS;
    spec->async = one_in(3);
    if (spec->async)
        spec->max_staleness = one_of(0, 1, 2, 4);
    else if (one_in(3))
        spec->aggregate = (uint32_t)between(1, focus->crew);
    else
        spec->deterministic = one_in(3);
    uint64_t steps =
        world.sets ? between(8, world.tables ? 14 : 24) : between(2, small || crowded ? 5 : 14);
    if (one_in(3))
        spec->total_samples = steps * focus->crew * 2 + below(5);
    else if (small || world.sets || !one_in(4))
        spec->steps = steps * (spec->async ? focus->crew : 1);
}

/* Makes it a job of fixed ranks, or one whose workers hold the variables. */
static void choose_calls(void)
{
    Pb__Job *spec = &focus->spec;
    spec->async = spec->max_staleness = spec->aggregate = 0;
    for (size_t i = 0; i < spec->n_variables; i++)
        spec->variables[i]->kind = VARIABLE_HELD;
    if (!world.sets && one_in(3))
        spec->steps = spec->total_samples = spec->n_variables = 0;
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
    world.tight = world.job_count > 1 && one_in(6);
    world.latency_us = one_of(20, 200, 2000);
    world.compute_us = one_of(20, 500, 5000);
    world.disk_us = one_of(100, 5000, 100000);
    world.buffer_bytes = small ? one_of(200, 1000) : one_of(48, 200, 200, 1000, 1000, 1000);
    world.split_odds = one_of(0, 3, 10);
    world.mapped_odds = one_of(0, 0, 1, 2);
    world.abstain_odds = one_of(0, 0, 2, 10);
    world.infinite_odds = one_of(0, 0, 4, 30);
    world.own_rate_odds = one_of(0, 3);
    world.chore_odds = world.seed % 2 ? 4 : 0;
    if (world.sets) {
        world.exit_when_done = world.tight = world.shared_folder = false;
        world.timeout_ms = one_of(400, 1000, 1000, 4000);
        world.buffer_bytes = one_in(8) ? 200 : 2000;
        world.mapped_odds = one_of(0, 1, 1, 2);
        world.infinite_odds = one_of(0, 0, 0, 30);
    }
    if (!world.tables)
        return;
    world.checkpoints |= one_in(2);
    world.cramped = !small && !world.sets && world.job_count == 1 && one_in(4);
    world.spills = one_in(3);
    world.buffer_bytes *= small || one_in(8) ? 1 : 8; /* a step has a chunk for each section */
}

static void on_revival(struct timer *timer)
{
    uint32_t index = (uint32_t)(timer - world.revivals);
    if (index < world.shard_count && !world.servers[index])
        server_start(index);
}

const struct layout *scenario_layout(uint32_t shard_count)
{
    struct error error;
    struct layout *layout = &focus->layouts[shard_count];
    if (!layout->chunks && layout_init(layout, &focus->spec, shard_count, &error) < 0)
        sim_fail("%s", error.text);
    if (layout->chunk_elements != SIM_CHUNK_ELEMENTS)
        sim_fail("the layout was built without the simulation's grain");
    layout->row_room_bytes = min_u64(layout->row_room_bytes, focus->row_room_bytes);
    return layout;
}

void scenario_set_shards(uint32_t count)
{
    EACH_JOB()
        focus->layout = scenario_layout(count);
    world.shard_count = count;
    if (world.sets)
        admin_start();
    for (uint32_t i = 0; i < count && !world.sets; i++) {
        world.revivals[i].fire = on_revival;
        timer_arm(&world.revivals[i], below(one_in(8) ? 200 * MS : MS));
    }
}

/* ---- A seed */

static void choose_jobs(bool small)
{
    static const char *const names[] = {DEFAULT_JOB, "z", "a/b", "m n", "%s"};
    world.job_count = small                         ? 1
                      : world.sets                  ? one_of(1, 1, 1, 2)
                      : world.calls || world.tables ? one_of(1, 1, 2)
                                                    : one_of(1, 1, 2, 2, 2, 2, 3, SIM_JOBS);
    const char *const *name = &names[!small && one_in(4)];
    EACH_JOB() {
        focus->name = *name++;
        focus->crew = small                ? one_of(1, 2, 3)
                      : focus > world.jobs ? one_of(1, 2, 2, 3)
                      : world.sets         ? one_of(1, 2, 2, 3, 3, 4)
                      : one_in(1000)       ? one_of(64, 128, 256)
                      : one_in(50)         ? (uint32_t)between(6, 24)
                                           : one_of(1, 2, 2, 3, 3, 4, 5);
        bool calls = world.calls && (focus == world.jobs || !one_in(4));
        focus->crew =
            calls || world.tables ? (uint32_t)min_u64(focus->crew, SIM_RANKS) : focus->crew;
        world.workers += focus->crew;
        choose_job(small);
        if (calls)
            choose_calls();
        if (world.tables && (focus == world.jobs || one_in(2)))
            tables_choose();
    }
}

/* Jobs overlap, or one comes as another ends. */
static void begin_job(bool small)
{
    focus->encores = !small && !world.sets && one_in(4);
    uint32_t quorum = focus->crew > 16 || !one_in(3) ? focus->crew : 0;
    uint64_t start_us =
        focus > world.jobs && one_in(3) ? below(300 * (uint64_t)world.latency_us) : 0;
    if (focus_has_ranks())
        ranks_launch(start_us);
    focus->harmed = world.tight && spec_is_held(&focus->spec); /* an upload may find no room */
    focus->steady = quorum > 0;
    for (uint32_t i = 0; i < focus->crew && !focus_has_ranks(); i++) {
        struct habits habits = operator_habits();
        habits.quorum = quorum;
        habits.quota = small && i == 0 ? 0 : habits.quota;
        focus->steady &= !habits.quota;
        operator_hire(habits, start_us + below(10 * (uint64_t)world.latency_us));
    }
    const Pb__Job *spec = &focus->spec;
    trace("job %s: %u workers, %u chunks, %s%s, %s, aggregate %u, staleness %u, %" PRIu64
          " steps, %" PRIu64 " samples",
          focus->name, focus->crew, focus->layout->chunk_count,
          focus_has_ranks()    ? "ranks"
          : spec_is_held(spec) ? "held"
          : spec->async        ? "async"
                               : "sync",
          spec->deterministic ? ", deterministic" : "", wires[spec->wire].name, spec->aggregate,
          spec->max_staleness, spec->steps, spec->total_samples);
}

void scenario_begin(uint64_t seed, bool small)
{
    clock_start(seed);
    updates_start();
    choose_jobs(small);
    choose_cluster(small);
    scenario_set_shards(small                                 ? one_of(1, 2) + world.sets
                        : world.sets                          ? one_of(1, 2, 2, 3, 3, 3, 3, 4, 4, 5)
                        : one_in(world.workers > 32 ? 2 : 30) ? (uint32_t)between(4, SIM_SHARDS)
                                                              : one_of(1, 2, 2, 2, 3));
    if (!small)
        (world.sets ? mishaps_choose : faults_choose)();
    trace("seed %" PRIu64 ": %u shards, timeout %u ms%s%s%s", seed, world.shard_count,
          world.timeout_ms,
          !world.checkpoints   ? ""
          : world.named_folder ? ", checkpoints"
                               : ", default checkpoints",
          world.shared_folder ? ", one folder" : "", world.tight ? ", tight memory" : "");
    EACH_JOB() {
        operator_start();
        begin_job(small);
    }
}

bool scenario_advance(void)
{
    clock_advance();
    (world.sets ? mishaps_consider : faults_consider)();
    world.over = true;
    EACH_JOB()
        world.over &= focus->over;
    return !world.over;
}

void scenario_end(void)
{
    uint32_t harmed = 0;
    EACH_JOB() {
        harmed += focus->harmed;
        console_kill();
        while (focus->trainer_count > 0)
            trainer_kill(focus->trainers[0], false);
    }
    sim_cases[CASE_SPARED] += harmed ? world.job_count - harmed : 0;
    if (world.sets)
        admin_stop();
    for (uint32_t i = 0; i < SIM_SHARDS; i++) {
        if (world.servers[i])
            server_kill(world.servers[i], false, 0);
    }
    updates_stop();
    EACH_JOB() {
        for (size_t i = 0; i < COUNT_OF(focus->layouts); i++)
            layout_free(&focus->layouts[i]);
        disk_free();
    }
    clock_stop();
}
