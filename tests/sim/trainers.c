/* The shell of a client, and a training loop that checks all it is given. The loop sleeps until the
 * client says that it has progressed, so a missed wake-up is a hang. */
#include <stdio.h>

#include "libworker/core/client_state.h"
#include "tests/sim/loops.h"
#include "tests/sim/sets/sets.h"

/* What a worker leaves in a gradient's buffer while that is its own. */
#define SCRIBBLE 0.5F

struct trainer {
    struct process process;
    struct client_host host;
    struct client *client;
    struct timer poll, loop;
    struct habits habits;
    uint32_t number, slowness;
    Pb__Job spec;
    struct arenas arenas;
    struct mapping *mapping;
    uint64_t cut_until_us[SIM_SHARDS];
    union tuning tunings[SIM_GROUPS + SIM_TABLES];
    bool own_rate;
    struct row_loop *rows; /* NULL without tables */
    struct loop *program;  /* in place of the training loop here, or NULL */

    enum {
        JOINING,
        STEPPING,
        PULLING,
        PUSHING,
        ENDING,
        FINISHING,
        ABORTING,
    } doing;
    uint32_t cursor, steps;
    uint64_t waiting_since_us; /* 0 unless it waits */
    uint64_t hung_until_us;
    uint64_t connected_us, claimed_us, checked_stamp;
    struct turn *turn;
    struct chore chore;
    bool on_chore;
    bool trained, anchored;   /* this turn has pushed a trained variable, and the anchor */
    bool held[SIM_VARIABLES]; /* the buffers are the loop's */
    float *seen;              /* and the values were these */
    const struct version *bases[SIM_CHUNKS];
    const struct gradient *pending[SIM_CHUNKS], *rounded[SIM_CHUNKS];
};

struct process *trainer_process(struct trainer *trainer)
{
    return &trainer->process;
}

struct client *trainer_client(struct trainer *trainer)
{
    return trainer->client;
}

/* ---- The shell */

static struct channel *dial(struct client_host *host, const struct address *address,
                            enum dialled dialled)
{
    bool share = dialled == DIAL_SHARED;
    struct trainer *trainer = CONTAINER_OF(host, struct trainer, host);
    if (!host->in_job && !arenas_settle(&trainer->arenas))
        return NULL;
    if (world.sets) {
        if (share && !trainer->mapping)
            trainer->mapping = mapping_create(&trainer->arenas);
        return members_dial(&trainer->process, address, share ? trainer->mapping : NULL);
    }
    bool known = strncmp(address->host, "shard", 5) == 0 && address->host[5];
    uint32_t index = (uint32_t)(address->host[5] - '0') % SIM_SHARDS;
    bool reachable = known && (!share || one_in(world.mapped_odds));
    if (share && reachable && !trainer->mapping)
        trainer->mapping = mapping_create(&trainer->arenas);
    return wire_dial(&trainer->process, reachable ? world.servers[index] : NULL,
                     &trainer->cut_until_us[index], share ? trainer->mapping : NULL);
}

static int renew_arenas(struct client_host *host, struct error *error)
{
    struct trainer *trainer = CONTAINER_OF(host, struct trainer, host);
    sim_cases[CASE_RENEWAL] += mapping_release(trainer->mapping);
    trainer->mapping = NULL;
    return arenas_renew(&trainer->arenas, error);
}

static void check_plan(const struct trainer *trainer)
{
    const struct plan *plan = &trainer->client->joining.plan;
    struct point newest = disk_newest(plan->point.job, trainer->claimed_us);
    focus->contested |= focus->planned_job && focus->planned_job != plan->point.job;
    focus->planned_job = plan->point.job;
    bool keeps_all = true, tidying = false, holds = false;
    for (uint32_t i = 0; i < world.shard_count; i++) {
        keeps_all &= trainer->client->joining.views[i].source == PB__SOURCE__KEEP;
        holds |= trainer->client->joining.views[i].point.job == plan->point.job;
        tidying |= world.servers[i] && tenancy_of(world.servers[i])->first;
    }
    bool spared = !world.named_folder && spec_is_in_values(&focus->spec); /* a rollback */
    bool discarded = tidying && focus->restarted; /* its files are being set aside */
    require(!newest.job || keeps_all || discarded ||
                (spared && !point_before(trainer->client->member.point, newest)) ||
                (plan->restored.job && !point_before(plan->restored, newest)),
            "%s passes over the checkpoint of step %" PRIu64, trainer->process.name, newest.step);
    require(!spared || !plan->restored.job || !trainer->client->member.has_values ||
                point_before(trainer->client->member.point, plan->restored),
            "%s rolls back a job that its values are all of", trainer->process.name);
    require(world.named_folder || !plan->restored.job || trainer->client->member.has_values ||
                holds,
            "%s resumes from the state folder unasked", trainer->process.name);
    require(!world.named_folder || trainer->habits.restart || plan->restored.job ||
                plan->state_lost || keeps_all || tidying ||
                !disk_newest(0, trainer->claimed_us).job,
            "%s starts afresh beside a checkpoint", trainer->process.name);
    require(!world.named_folder ||
                (plan->point.step >= focus->owed_step && (plan->restored.job || !focus->owed_step)),
            "SIGTERM left no checkpoint of step %" PRIu64 " or later", focus->owed_step);
    uint64_t slack = focus->spec.async ? 2 * (uint64_t)focus->started : 2;
    require(!plan->state_lost || plan->point.step <= trainer->client->member.point.step + slack ||
                world.now_us > trainer->connected_us + 900 * MS,
            "%s seeds a shard with old values, and gives no other worker the chance",
            trainer->process.name);
    require(!plan->state_lost || !world.checkpoints || spec_is_in_values(&focus->spec) ||
                focus->disk_harmed || focus->restarted || plan->point.step == 0 ||
                (world.named_folder && focus->contested) /* and another took its initial files */,
            "%s seeds a shard whose optimizer state should be in a checkpoint",
            trainer->process.name);
    sim_cases[CASE_REDEAL] += plan->foreign_parts > 0;
}

static void on_settled(struct process *process)
{
    struct trainer *trainer = CONTAINER_OF(process, struct trainer, process);
    const struct client *client = trainer->client;
    if (client->member.phase <= PHASE_CONNECTING)
        trainer->connected_us = world.now_us;
    if (client->member.phase < PHASE_CLAIMING || client->member.phase == PHASE_PAUSED ||
        (client->member.phase == PHASE_CLAIMING && !client->joining.lead.has_looked))
        trainer->claimed_us = world.now_us;
    uint64_t now_ms = world.now_us / MS, due_ms = client_poll(trainer->client, now_ms);
    if (due_ms != UINT64_MAX)
        timer_arm(&trainer->poll, max_u64(due_ms, now_ms + 1) * MS - world.now_us);
    if (trainer->host.progressed && trainer->waiting_since_us)
        timer_arm(&trainer->loop, below(world.latency_us));
    trainer->host.progressed = false;
    if (client->member.phase == PHASE_RESETTING &&
        client->joining.stamp != trainer->checked_stamp) {
        trainer->checked_stamp = client->joining.stamp;
        if (world.sets)
            lineage_note_reset(client);
        else if (spec_is_held(&focus->spec))
            holder_check_plan(client, trainer->claimed_us);
        else if (!trainer->program)
            check_plan(trainer);
    }
}

static void on_poll(struct timer *timer)
{
    wire_settle(timer->owner);
}

/* ---- Buffers */

static bool is_member(const struct trainer *trainer, const struct turn *turn)
{
    const struct membership *member = &trainer->client->member;
    return turn->worker && turn->worker == member->worker && turn->epoch->stamp == member->stamp;
}

static void take_buffers(struct trainer *trainer, uint32_t variable)
{
    const struct extent *extent = &focus->layout->variables[variable];
    memcpy(trainer->seen + extent->offset, trainer->arenas.values + extent->offset,
           extent->count * sizeof(float));
    for (uint64_t i = 0; i < extent->count; i++)
        trainer->arenas.gradients[extent->offset + i] = SCRIBBLE;
    trainer->held[variable] = true;
}

static void give_buffers(struct trainer *trainer, uint32_t variable)
{
    const struct extent *extent = &focus->layout->variables[variable];
    require(!trainer->held[variable] ||
                memcmp(trainer->seen + extent->offset, trainer->arenas.values + extent->offset,
                       extent->count * sizeof(float)) == 0,
            "variable %u of %s changes while the training loop has it", variable,
            trainer->process.name);
    trainer->held[variable] = false;
}

static void read_variable(struct trainer *trainer, uint32_t variable, bool final)
{
    const struct extent *extent = &focus->layout->variables[variable];
    const struct turn *turn = trainer->turn;
    bool stale = client_is_stale(trainer->client), member = is_member(trainer, turn);
    require(!stale || focus->harmed || focus->spec.aggregate ||
                (world.sets && (trainer->habits.observer || trainer->steps == 0)),
            "%s is left behind without a fault", trainer->process.name);
    require(!stale || !member || focus->spec.aggregate,
            "step %" PRId64 " closed without %s, which is on its roster", turn->token.step,
            trainer->process.name);
    for (uint32_t i = extent->first_chunk;
         i < extent->first_chunk + extent->chunk_count && model_follows(i); i++) {
        const float *values = trainer->arenas.values + focus->layout->chunks[i].offset;
        const struct gradient *pending = trainer->pending[i];
        trainer->pending[i] = NULL;
        if (stale && (final || !member))
            continue;
        trainer->bases[i] =
            world.sets
                ? tree_read(turn, i, values, trainer->client->chunks.states[i].version, final)
            : final ? model_read_final(turn->epoch, i, values, (uint64_t)turn->token.step)
            : trainer->habits.observer
                ? model_read(&(struct turn){.epoch = turn->epoch}, i, values, true)
                : model_read(turn, i, values, stale);
        if (pending && pending->turn->epoch == turn->epoch && pending->turn->worker == turn->worker)
            model_check_counted(pending, trainer->bases[i]);
    }
    take_buffers(trainer, variable);
}

/* ---- The training loop. Each function makes one call, and returns its result. */

static void check_staleness(const struct trainer *trainer)
{
    for (uint32_t i = 0; focus->spec.max_staleness && !focus->harmed && i < focus->trainer_count;
         i++) {
        const struct trainer *other = focus->trainers[i];
        bool together =
            other->habits.quorum == focus->crew && trainer->habits.quorum == focus->crew;
        require(!together || other->doing != PULLING || other->client->controls.rosters > 1 ||
                    other->client->member.stats.joins > 1 ||
                    other->turn->epoch != trainer->turn->epoch || focus->started > focus->crew ||
                    trainer->steps < other->steps + focus->spec.max_staleness + focus->unhalted,
                "%s is too far ahead of %s", trainer->process.name, other->process.name);
    }
}

/* Unless the step has been lost, the model now expects it to count. */
static void write_gradient(struct trainer *trainer, uint32_t variable)
{
    if (!trainer->held[variable])
        read_variable(trainer, variable, false);
    give_buffers(trainer, variable);
    if (client_is_stale(trainer->client))
        return;
    const struct extent *extent = &focus->layout->variables[variable];
    for (uint32_t i = extent->first_chunk; i < extent->first_chunk + extent->chunk_count; i++) {
        const struct gradient *gradient =
            model_push(trainer->turn, i, model_follows(i) ? trainer->bases[i] : NULL,
                       trainer->arenas.gradients + focus->layout->chunks[i].offset);
        if (!gradient)
            continue;
        trainer->pending[i] = gradient;
        rounding_disguise(trainer->client, gradient, &trainer->rounded[i]);
    }
    if (!trainer->turn->broken)
        model_use(trainer->turn);
}

/* Before a call that ends the step. That pushes the anchor by itself, once its value has come. */
static void prepare_anchor(struct trainer *trainer)
{
    const struct turn *turn = trainer->turn;
    uint32_t anchor = focus_variables();
    struct error error;
    if (!trainer->rows || !turn || trainer->anchored || !(turn->rows || trainer->trained) ||
        trainer->client->chunks.missing_by_variable[anchor] > 0 ||
        client_pull(trainer->client, anchor, &error) != LW_OK)
        return;
    trainer->anchored = true;
    write_gradient(trainer, anchor);
}

/* `serial` is the client's from before the call. */
static void note_step_end(const struct trainer *trainer, uint64_t serial)
{
    if (trainer->client->exchange.serial != serial && trainer->turn &&
        is_member(trainer, trainer->turn))
        model_use(trainer->turn);
}

static int next_step(struct trainer *trainer, struct error *error)
{
    lw_token token = LW_TOKEN_INIT;
    prepare_anchor(trainer);
    for (uint32_t i = 0; i < trainer->spec.n_variables; i++)
        give_buffers(trainer, i);
    uint64_t serial = trainer->client->exchange.serial;
    int result = client_next_step(trainer->client, &token, error);
    note_step_end(trainer, serial);
    if (result != LW_OK && result != LW_DONE)
        return result;
    const struct turn *before = trainer->turn;
    struct turn *turn = trainer->turn = sim_alloc(sizeof *turn);
    *turn = (struct turn){.epoch = model_epoch(trainer->client->member.stamp),
                          .worker = trainer->client->member.worker,
                          .token = token,
                          .begun_us = world.now_us,
                          .weight = (uint32_t)token.samples};
    trainer->cursor = 0;
    trainer->trained = trainer->anchored = false;
    if (trainer->rows)
        row_loop_turn(trainer->rows, turn);
    trainer->doing = result == LW_DONE ? ENDING : PULLING;
    trace("%s (worker %u) %s %" PRId64 ", rank %d of %d, samples %" PRId64 "+%" PRId64,
          trainer->process.name, turn->worker, result == LW_DONE ? "is done at" : "has step",
          token.step, token.rank, token.world, token.first_sample, token.samples);
    if (world.sets)
        lineage_note_turn(trainer->client, turn, before);
    if (world.sets && result == LW_OK)
        trainer_hang(trainer, admin_pause_us(&token));
    require(focus->harmed || world.sets || token.joins == 1, "%s joins again without a fault",
            trainer->process.name);
    if (result == LW_DONE) {
        focus->ended = true;
        if (!trainer->habits.observer)
            model_check_end(turn->epoch, (uint64_t)token.position);
    }
    if (result == LW_DONE || trainer->habits.observer)
        return LW_OK;
    require(token.samples > 0 && token.rank < token.world &&
                (!trainer->spec.steps || (uint64_t)token.step < trainer->spec.steps) &&
                (!trainer->spec.total_samples ||
                 (uint64_t)(token.first_sample + token.samples) <= trainer->spec.total_samples),
            "%s has a token beyond the job", trainer->process.name);
    require(focus->spec.async || !before || !is_member(trainer, before) ||
                (focus->spec.aggregate || focus->spec.total_samples
                     ? token.step > before->token.step
                     : token.step == before->token.step + 1),
            "%s skips or repeats a step", trainer->process.name);
    trainer->steps++;
    check_staleness(trainer);
    for (uint32_t group = 0; group < SIM_GROUPS + trainer->spec.n_tables; group++)
        turn->tunings[group] = trainer->tunings[group] =
            model_tuning(group, trainer->own_rate ? 3 : (unsigned)(token.step + group) % 3);
    if (one_in(8)) {
        turn->weight = (uint32_t)between(1, 7);
        return client_set_samples(trainer->client, turn->weight, error);
    }
    return LW_OK;
}

static void consider_chore(struct trainer *trainer)
{
    trainer->chore =
        (struct chore){.variable = trainer->cursor, .turn = trainer->turn, .bases = trainer->bases};
    trainer->on_chore = chore_choose(&trainer->chore, trainer->client);
    if (trainer->on_chore && trainer->chore.put)
        give_buffers(trainer, trainer->cursor);
}

/* After a Put, the push reads the variable again. */
static int run_chore(struct trainer *trainer, struct error *error)
{
    int result = chore_run(&trainer->chore, trainer->client, error);
    trainer->on_chore = result == CLIENT_WAIT;
    return result;
}

static int pull(struct trainer *trainer, struct error *error)
{
    if (trainer->on_chore)
        return run_chore(trainer, error);
    bool final = trainer->doing == ENDING;
    if (trainer->cursor == focus_variables()) {
        if (final && trainer->rows)
            read_variable(trainer, trainer->cursor, true);
        trainer->doing = final ? FINISHING : trainer->habits.observer ? STEPPING : PUSHING;
        return LW_OK;
    }
    bool skips = !final && !trainer->waiting_since_us && one_in(world.abstain_odds);
    int result = skips ? LW_OK : client_pull(trainer->client, trainer->cursor, error);
    if (result == LW_OK && !skips) {
        read_variable(trainer, trainer->cursor, final);
        consider_chore(trainer);
    }
    trainer->cursor += result == LW_OK;
    return result;
}

static void end_turn(struct trainer *trainer)
{
    bool finishes = trainer->habits.quota && trainer->steps >= trainer->habits.quota;
    trainer->doing = finishes ? FINISHING : STEPPING;
    for (uint32_t i = 0; i < trainer->spec.n_variables; i++)
        give_buffers(trainer, i);
}

static int push(struct trainer *trainer, struct error *error)
{
    if (trainer->cursor == 0) {
        end_turn(trainer);
        return LW_OK;
    }
    uint32_t variable = trainer->cursor - 1;
    bool skips = trainer->spec.variables[variable]->kind == VARIABLE_FROZEN ||
                 (!trainer->waiting_since_us && one_in(world.abstain_odds));
    int result = skips ? LW_OK : client_begin_push(trainer->client, variable, error);
    trainer->cursor -= result == LW_OK;
    if (result != LW_OK || skips)
        return result;
    bool finite = !one_in(world.infinite_odds);
    trainer->turn->broken |= !finite;
    trainer->trained |= trainer->spec.variables[variable]->kind == VARIABLE_TRAINED;
    write_gradient(trainer, variable);
    client_end_push(trainer->client, variable, finite);
    return LW_OK;
}

static int leave(struct trainer *trainer, struct error *error)
{
    focus->left_early |= !trainer->client->steps.done;
    if (trainer->doing == FINISHING && trainer->client->steps.caller != CALLER_LEAVING)
        prepare_anchor(trainer);
    uint64_t serial = trainer->client->exchange.serial;
    int result = client_leave(
        trainer->client, trainer->doing == FINISHING ? FAREWELL_FINISH : FAREWELL_HURRY, error);
    note_step_end(trainer, serial);
    if (result != LW_OK)
        return result;
    for (uint32_t i = 0; i < SIM_CHUNKS && trainer->doing == FINISHING && !focus->harmed; i++) {
        if (trainer->pending[i])
            model_check_counted(trainer->pending[i], NULL);
    }
    return LW_DONE;
}

/* Calls for tables come between the others of a turn, and the rest of them before it ends. */
static bool turns_to_rows(const struct trainer *trainer)
{
    if (!row_loop_is_due(trainer->rows) || trainer->doing == ABORTING)
        return false;
    return row_loop_is_busy(trainer->rows) || trainer->doing == STEPPING ||
           trainer->doing == FINISHING || (!trainer->waiting_since_us && one_in(2));
}

static int make_call(struct trainer *trainer, struct error *error)
{
    if (trainer->program)
        return trainer->program->call(trainer->program, error);
    if (turns_to_rows(trainer))
        return row_loop_call(trainer->rows, error);
    switch (trainer->doing) {
    case JOINING: {
        int result = client_join(trainer->client, error);
        trainer->doing = result == LW_OK ? STEPPING : JOINING;
        return result;
    }
    case STEPPING:
        return next_step(trainer, error);
    case PULLING:
    case ENDING:
        return pull(trainer, error);
    case PUSHING:
        return push(trainer, error);
    default:
        return leave(trainer, error);
    }
}

static void on_loop(struct timer *timer)
{
    struct trainer *trainer = CONTAINER_OF(timer, struct trainer, loop);
    struct error error;
    int result = LW_OK;
    if (trainer->hung_until_us > world.now_us && !trainer->waiting_since_us) {
        timer_arm(timer, trainer->hung_until_us - world.now_us);
        return;
    }
    do {
        result = make_call(trainer, &error);
        if (result != CLIENT_WAIT)
            trainer->waiting_since_us = 0;
    } while (result == LW_OK && !one_in(3) &&
             !(world.sets && trainer->hung_until_us > world.now_us));
    if (result < 0)
        (world.sets ? admin_judge_refusal : operator_judge_refusal)(trainer->client, result,
                                                                    error.text);
    if (result < 0 || result == LW_DONE) {
        trace("%s exits: %s", trainer->process.name, result < 0 ? error.text : "done");
        trainer_kill(trainer, false);
        return;
    }
    if (trainer->host.needs_poll)
        timer_arm(&trainer->poll, below(world.latency_us));
    if (result == LW_OK)
        timer_arm(timer, below((uint64_t)world.compute_us * trainer->slowness));
    else if (!trainer->waiting_since_us)
        trainer->waiting_since_us = world.now_us;
}

void trainer_check_wait(struct trainer *trainer)
{
    const struct process *process = &trainer->process;
    uint64_t since_us =
        max_u64(trainer->waiting_since_us, max_u64(process->logged_us, process->thaw_us));
    require(!trainer->waiting_since_us || world.now_us < since_us + (REMINDER_MS + 2500) * MS,
            "%s waits in silence", process->name);
}

/* ---- Coming and going */

static const float **make_initial(uint32_t number)
{
    const float **initial = sim_alloc(SIM_VARIABLES * sizeof *initial);
    for (uint32_t i = 0; i < focus->layout->variable_count; i++) {
        const struct extent *extent = &focus->layout->variables[i];
        float *values = sim_alloc(extent->count * sizeof *values);
        for (uint64_t k = 0; k < extent->count; k++)
            values[k] = model_initial(number, extent->offset + k);
        initial[i] = values;
    }
    return initial;
}

/* In an order of its own. */
static struct address *list_shards(void)
{
    struct address *list = sim_alloc(world.shard_count * sizeof *list);
    uint64_t first = below(world.shard_count);
    for (uint32_t i = 0; i < world.shard_count; i++) {
        struct error error;
        char text[] = "shard0:1";
        text[5] = (char)('0' + (first + i) % world.shard_count);
        address_parse(&list[i], text, &error);
    }
    return list;
}

struct trainer *trainer_start(struct habits habits)
{
    struct trainer *trainer = focus->trainers[focus->trainer_count++] = sim_alloc(sizeof *trainer);
    struct process *process = &trainer->process;
    trainer->number = ++focus->started;
    process_init(process, "trainer", trainer->number);
    process->settled = on_settled;
    trainer->host = (struct client_host){.dial = dial, .renew_arenas = renew_arenas};
    trainer->poll = (struct timer){.fire = on_poll, .owner = process};
    trainer->loop = (struct timer){.fire = on_loop, .owner = process};
    trainer->habits = habits;
    focus->restarted |= habits.restart;
    trainer->slowness = one_of(1, 1, 1, 2, 8);
    trainer->own_rate = one_in(world.own_rate_odds);
    trainer->spec = focus->spec;
    trainer->seen = sim_alloc(SIM_CHUNKS * SIM_CHUNK_ELEMENTS * sizeof(float));
    bool shares = world.mapped_odds && !one_in(4);
    struct error error;
    if (arenas_create(&trainer->arenas, focus->layout->arena_bytes, shares, &error) < 0)
        sim_fail("%s", error.text);
    uint32_t listed = world.shard_count;
    process->host = world.sets ? admin_choose_host() : 0;
    struct address *addresses = world.sets ? members_list(&listed) : list_shards();
    struct client_config config = {
        .spec = &trainer->spec,
        .layout = scenario_layout(listed),
        .addresses = addresses,
        .values = trainer->arenas.values,
        .gradients = trainer->arenas.gradients,
        .initial = make_initial(trainer->number),
        .tunings = trainer->tunings,
        .name = process->name,
        .job = focus->name,
        .samples = between(1, 4),
        .quorum = habits.quorum,
        .place = trainer->number * 5 % 7,
        .restart = habits.restart,
        .observer = habits.observer,
        .keeps_state =
            (world.chore_odds && trainer->number % 2) || trainer->number % 3 == 0 || focus->tables,
        .stores = trainer->number % 3 == 0,
        .tcp_only = trainer->arenas.fd < 0,
        .seed = below(UINT64_MAX),
        .log = &process->log,
        .tracer = is_traced(trainer->number) ? &sim_tracer : NULL,
        .host = &trainer->host,
    };
    if (spec_has_calls(&focus->spec)) {
        trainer->program = habits.script ? rank_start(habits, &config.seat) : holder_start();
        config.keeps_state = config.stores = config.stores && !habits.script;
    }
    trace("%s starts: quorum %u, quota %u%s%s", process->name, habits.quorum, habits.quota,
          habits.restart ? ", --restart" : "", habits.observer ? ", observer" : "");
    trainer->client = client_create(&config, world.now_us / MS);
    if (!trainer->client)
        sim_fail("out of memory");
    trainer->rows = focus->tables ? row_loop_create(trainer->client) : NULL;
    if (trainer->program) {
        trainer->program->client = trainer->client;
        trainer->program->name = process->name;
        trainer->program->habits = habits;
    }
    timer_arm(&trainer->loop, 0);
    return trainer;
}

void trainer_kill(struct trainer *trainer, bool silently)
{
    for (uint32_t i = 0; i < trainer->spec.n_variables; i++)
        give_buffers(trainer, i);
    if (trainer->program)
        trainer->program->end(trainer->program);
    if (trainer->rows)
        row_loop_end(trainer->rows);
    wire_sever(&trainer->process, silently);
    client_destroy(trainer->client);
    wire_free(&trainer->process);
    mapping_release(trainer->mapping);
    arenas_free(&trainer->arenas);
    uint32_t at = 0;
    while (focus->trainers[at] != trainer)
        at++;
    focus->trainers[at] = focus->trainers[--focus->trainer_count];
}

void trainer_dismiss(struct trainer *trainer)
{
    trainer->doing = ABORTING;
    if (trainer->program)
        trainer->program->dismissed = true;
    timer_arm(&trainer->loop, 0);
}

void trainer_hang(struct trainer *trainer, uint64_t duration_us)
{
    trainer->hung_until_us = world.now_us + duration_us;
}

void trainer_cut(struct trainer *trainer, uint32_t shard, uint64_t duration_us)
{
    trainer->cut_until_us[shard] =
        max_u64(trainer->cut_until_us[shard], world.now_us + duration_us);
}
