/* A job's operator, who does only what the messages ask of a user: add workers that are waited for,
 * store a result, and use --restart when nothing is left to go on from. */
#include "libworker/core/client_state.h"
#include "psd/job/parts.h"
#include "tests/sim/loops.h"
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

struct habits operator_habits(void)
{
    bool endless = !focus->spec.steps && !focus->spec.total_samples;
    return (struct habits){.quota = endless || one_in(8) ? (uint32_t)between(1, 8) : 0};
}

static void on_hire(struct timer *timer)
{
    focus->hires--;
    struct habits habits = CONTAINER_OF(timer, struct hire, timer)->habits;
    habits.observer &= !spec_has_calls(&focus->spec);
    if (focus_has_ranks() && !habits.script)
        ranks_launch(0);
    else if (focus->trainer_count < SIM_TRAINERS)
        trainer_start(habits);
}

void operator_hire(struct habits habits, uint64_t delay_us)
{
    struct hire *hire = sim_alloc(sizeof *hire);
    *hire = (struct hire){{.fire = on_hire, .owner = &focus->operator}, habits};
    focus->hires++;
    timer_arm(&hire->timer, delay_us);
}

void operator_judge_refusal(const struct client *client, int code, const char *reason)
{
    /* Some shards may still be setting their files aside. */
    bool hopeless =
        strstr(reason, "no checkpoint is whole") &&
        (!disk_newest(0, world.now_us).job || model_job_count() > 1 || focus->restarted);
    if (code == LW_EUNSTORED || strstr(reason, "not stored yet")) {
        require(focus->harmed || (code != LW_EUNSTORED && !world.checkpoints), "%s fails: %s",
                client->config.name, reason);
        focus->needs_restart |= code != LW_EUNSTORED && one_in(2);
        return;
    }
    if (world.tight && strstr(reason, "other jobs hold"))
        return;
    bool replaced =
        (strstr(reason, "another job than") || strstr(reason, "lost their job while")) &&
        model_job_count() > 1;
    require(code == LW_EBROKEN ? world.infinite_odds > 0
                               : code == LW_EREFUSED && (hopeless || replaced),
            "%s fails: %s", client->config.name, reason);
    focus->needs_restart |= !client->member.joined;
    focus->left_early |= code == LW_EBROKEN;
}

/* Whether it waits, rightly, for values that nobody has. */
static bool is_stranded(const struct client *client)
{
    if (client->joining.plan.verdict != PLAN_WAIT || client->member.phase > PHASE_PAUSED ||
        !strstr(client->joining.plan.reason.text, "has lost its values"))
        return false;
    require(focus->harmed, "a shard has lost its values without a fault");
    return true;
}

static void start_anew(void)
{
    struct habits habits = operator_habits();
    habits.restart = focus->needs_restart;
    focus->needs_restart = false;
    operator_hire(habits, 0);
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
        require(focus->harmed || !world.checkpoints, "shard %u keeps a job that is in its file", i);
        if (one_in(8))
            console_store(shard->generation.reached);
    }
}

static void tend_empty_job(void)
{
    store_result();
    focus->ended |= focus_has_ranks(); /* nothing is left to resume */
    bool ending = any_shard_is(PB__PHASE__ENDED), held = ending || any_shard_is(PB__PHASE__READY);
    if (!focus->ended) {
        start_anew();
    } else if (focus->encores > 0) {
        focus->encores--;
        focus->ended = false;
        focus->spec.steps += focus->spec.steps && !held ? 3 : 0;
        start_anew();
    } else {
        /* A shard may have missed the end, or hold a later job that was left. */
        focus->over = !ending && (!held || focus->harmed || focus->left_early);
    }
}

/* Others may need the memory of what is left of the job. */
static void make_way(void)
{
    for (uint32_t i = 0; world.tight && i < world.shard_count; i++) {
        const struct job_parts *shard = server_job(world.servers[i]);
        if (shard && (shard->generation.memory_bytes > 0 || shard->uploads.kept)) {
            focus->harmed = true;
            store_result();
            if (!focus->console)
                console_start(CONSOLE_STOP);
            return;
        }
    }
}

static void on_round(struct timer *timer)
{
    timer_arm(timer, ROUND_US);
    if (focus->over && focus->trainer_count == 0) {
        make_way();
        return;
    }
    focus->over = false;
    ranks_tend();
    uint32_t workers = 0, stranded = 0;
    for (uint32_t i = 0; i < focus->trainer_count; i++) {
        const struct client *client = trainer_client(focus->trainers[i]);
        trainer_check_wait(focus->trainers[i]);
        workers += !client->config.observer;
        stranded += is_stranded(client);
    }
    uint64_t patience_s = 0;
    EACH_JOB() {
        if (world.tight || focus == outer)
            patience_s += PATIENCE_S + focus->spec.steps + focus->spec.total_samples;
    }
    if (world.now_us >
        world.calm_us + (PATIENCE_TIMEOUTS * (uint64_t)world.timeout_ms + patience_s * 1000) * MS) {
        require(false, "the job does not end");
        focus->over = true;
    }
    if (focus->hires > 0)
        return;
    const struct job_parts *first = server_job(world.servers[0]);
    uint32_t missing = first && first->roster.queue && workers <= first->roster.queue->member_count
                           ? queue_missing(first->roster.queue, first->env.clock->now_ms)
                           : 0;
    focus->idle_rounds =
        missing > 0 || (workers > 0 && stranded == workers) ? focus->idle_rounds + 1 : 0;
    focus->needs_restart |= stranded > 0 && focus->idle_rounds > 3;
    for (uint32_t i = 0; focus->idle_rounds > 3 && i < max_u64(missing, 1); i++)
        start_anew();
    /* An observer that came too late waits for the next job, or watches one that was left. */
    for (uint32_t i = 0; workers == 0 && focus->ended && i < focus->trainer_count; i++) {
        const struct client *client = trainer_client(focus->trainers[i]);
        if (focus->harmed || !client->member.joined ||
            (first && first->generation.phase == PB__PHASE__READY))
            trainer_dismiss(focus->trainers[i]);
    }
    if (workers == 0)
        tend_empty_job();
    focus->over &= focus->trainer_count == 0 || world.unchecked;
}

void operator_start(void)
{
    process_init(&focus->operator, "operator", 1);
    focus->rounds = (struct timer){.fire = on_round, .owner = &focus->operator};
    if (!world.sets) /* a set's has all its jobs */
        timer_arm(&focus->rounds, ROUND_US);
}
