#include "trainer/run/train.h"

#include "trainer/command/stop.h"
#include "trainer/report/console.h"
#include "trainer/run/describe.h"
#include "trainer/run/evaluate.h"
#include "trainer/run/save.h"
#include "trainer/team/crew.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* One wild batch is no reason to end a job: nothing of its step counts. */
#define MAX_NON_FINITE_STEPS 10

/* One team's way through the job. */
struct loop {
    struct run *run;
    struct team *team;
    bool leads; /* the first team keeps the time, saves and evaluates */
    lw_token token;
    int64_t steps;
    struct progress progress;
    double marks[3], previous_marks[3]; /* where it is, in each unit of an interval */
    /* A step is timed from one loss to the next. A device may begin its backward pass only then. */
    uint64_t step_start_ns;
    uint64_t begin_ns, chores_ns; /* an interval in seconds counts only those of training */
    int non_finite_steps;
};

static double seconds_since(uint64_t start_ns)
{
    return (double)(monotonic_ns() - start_ns) / 1e9;
}

static void note_token(struct loop *loop)
{
    struct run *run = loop->run;
    const lw_token *token = &loop->token;
    pthread_mutex_lock(&run->lock);
    if (run->described && token->world != run->token.world && run->options->servers)
        log_info(run->log, "step %" PRId64 " has %d worker%s and a global batch of %" PRId64,
                 token->step, token->world, plural((uint64_t)token->world), token->step_samples);
    run->token = *token;
    if (loop->leads)
        report_reach(run->report, token->step);
    run_describe(run);
    pthread_mutex_unlock(&run->lock);
}

/* The timed part begins as it ends, with the values in place and the devices idle. */
static int keep_time(struct loop *loop, struct error *error)
{
    struct run *run = loop->run;
    struct stopwatch *stopwatch = &run->stopwatch;
    if (!loop->leads || loop->token.step < run->task.recipe.untimed_steps)
        return 0;
    if (stopwatch->start_ns) {
        lw_stats stats = update_stats(loop->team->update);
        if (stats.joins != stopwatch->latest.joins)
            stopwatch->rejoins_ns += stats.wait_ns - stopwatch->latest.wait_ns;
        stopwatch->latest = stats;
        return 0;
    }
    stopwatch->from_idle = loop->steps == 0;
    if (stopwatch->from_idle)
        loop->step_start_ns = monotonic_ns();
    if (update_fetch(loop->team->update, NULL, error) < 0)
        return -1;
    pthread_mutex_lock(&run->lock);
    stopwatch->start_ns = monotonic_ns();
    stopwatch->start_position = loop->token.position;
    stopwatch->start = stopwatch->latest = update_stats(loop->team->update);
    stopwatch->start_input_wait_ns = team_input_wait_ns(loop->team, DATA_TRAIN);
    update_take_waits(loop->team->update);
    pthread_mutex_unlock(&run->lock);
    return 0;
}

static void set_marks(struct loop *loop)
{
    memcpy(loop->previous_marks, loop->marks, sizeof loop->marks);
    int64_t timed_steps = loop->token.step - loop->run->task.recipe.untimed_steps;
    loop->marks[UNIT_EPOCHS] = loop->progress.epoch;
    loop->marks[UNIT_STEPS] = fmax((double)timed_steps, 0);
    loop->marks[UNIT_SECONDS] = seconds_since(loop->begin_ns + loop->chores_ns);
}

static bool crossed(const struct loop *loop, struct interval every)
{
    /* The tolerance makes 0.3 epochs three times 0.1. */
    return every.length > 0 && floor(loop->marks[every.unit] / every.length + 1e-9) >
                                   floor(loop->previous_marks[every.unit] / every.length + 1e-9);
}

/* Before a step, on the values that it starts from. This stays out of the step's own time. */
static int do_chores(struct loop *loop, struct error *error)
{
    struct run *run = loop->run;
    if (!loop->leads || loop->steps == 0)
        return 0;
    uint64_t start_ns = monotonic_ns();
    if (crossed(loop, run->options->save_every) && run_save(run, loop->team, error) < 0 &&
        !stop_requested())
        log_warning(run->log, "%s; training goes on", error->text);
    /* With a top-1 to stop at, each worker looks for itself while it would wait for the first. */
    bool evaluates =
        loop->token.rank == 0 || !run->options->servers || run->options->stop_at_top1 > 0;
    if (evaluates && run->task.test_count > 0 && crossed(loop, run->options->eval_every) &&
        run_evaluate_midway(run, loop->team, &loop->token, error) < 0 && !stop_requested())
        return -1;
    uint64_t chores_ns = monotonic_ns() - start_ns;
    loop->step_start_ns += chores_ns;
    loop->chores_ns += chores_ns;
    run->stopwatch.chores_ns += run->stopwatch.start_ns ? chores_ns : 0;
    return 0;
}

static void show_progress(const struct loop *loop, double loss)
{
    const struct run *run = loop->run;
    struct progress progress = loop->progress;
    double done = fmin(progress.epoch + progress.step_epochs, progress.job_epochs);
    double timed =
        done - (double)run->stopwatch.start_position / (double)run->task.recipe.epoch_samples;
    double seconds_left = -1;
    if (run->stopwatch.start_ns && timed > 0)
        seconds_left =
            seconds_since(run->stopwatch.start_ns) / timed * (progress.job_epochs - done);
    char label[96];
    snprintf(label, sizeof label, "step %" PRId64 ", epoch %.2f, loss %.3f", loop->token.step + 1,
             done, loss);
    console_progress(label, done / progress.job_epochs, seconds_left);
}

static void note_step(struct loop *loop, const struct score *score, double rate)
{
    double loss = score->loss / (double)score->samples;
    struct run *run = loop->run;
    uint64_t now_ns = monotonic_ns();
    pthread_mutex_lock(&run->lock);
    run->loss = loss;
    if (run->stopwatch.start_ns)
        run->stopwatch.images += loop->token.samples;
    if (loop->leads && run->stopwatch.start_ns) {
        struct step_report step = {
            .step = loop->token.step + 1,
            .images = run->stopwatch.images,
            .seconds = (double)(now_ns - loop->step_start_ns) / 1e9,
            .loss = loss,
            .learning_rate = rate,
            .top1 = (double)score->top1 / (double)score->samples,
            .top5 = (double)score->top5 / (double)score->samples,
        };
        report_step(run->report, &step);
        run->stopwatch.images = 0;
        run->stopwatch.steps++;
    }
    if (loop->leads)
        show_progress(loop, loss);
    pthread_mutex_unlock(&run->lock);
    loop->step_start_ns = now_ns;
}

static int diverged(const struct loop *loop, int64_t step, struct error *error)
{
    return error_set(error,
                     "the loss has not been finite for %d step%s, up to step %" PRId64
                     ", so training has diverged; lower --lr or raise --lr-warmup-epochs%s",
                     loop->non_finite_steps, plural((uint64_t)loop->non_finite_steps), step,
                     loop->run->options->servers ? ", and add --restart" : "");
}

/* Gives LW_DONE, with the token unused, once the job has reached its top-1. */
static int take_step(struct loop *loop, struct error *error)
{
    struct run *run = loop->run;
    struct team *team = loop->team;
    const lw_token *token = &loop->token;
    int64_t batch = run->options->mode == LW_ASYNC ? (int64_t)team->size * team->batch_size
                                                   : token->step_samples;
    loop->progress = recipe_progress(&run->task.recipe, token, batch);
    if (run->must_resume && !run->described && token->step == 0)
        return error_set(
            error,
            "%s is from an earlier run, but the shards have no checkpoint of that, and a new job "
            "would "
            "replace it. To resume, give --train_dir to the ps commands too; to start afresh, "
            "name another folder or add --restart",
            run->options->save);
    set_marks(loop);
    note_token(loop);
    if (keep_time(loop, error) < 0 || do_chores(loop, error) < 0)
        return -1;
    if (run->reached_top1)
        return LW_DONE;

    double rate = recipe_rate(&run->task.recipe, token, batch);
    update_set_learning_rate(team->update, rate);
    if (token->samples == 0) /* the data ran out before this rank, which still makes the update */
        return 0;
    struct score score;
    uint64_t start_ns = monotonic_ns();
    if (team_train(team, token, &score, error) < 0)
        return -1;
    if (run->devices.resident) /* elsewhere libworker traces the steps */
        run_trace(run, "steps", "step", start_ns);
    loop->steps++;
    note_step(loop, &score, rate);
    if (score.samples > 0 && !run->options->forward_only)
        loop->non_finite_steps = isfinite(score.loss) ? 0 : loop->non_finite_steps + 1;
    return loop->non_finite_steps < MAX_NON_FINITE_STEPS ? 0 : diverged(loop, token->step, error);
}

/* Gives LW_DONE, or LW_OK with a token unused if the worker is to leave. */
static int take_steps(struct loop *loop, struct error *error)
{
    for (;;) {
        int64_t last_step = loop->token.step;
        int result = update_next_step(loop->team->update, &loop->token, error);
        if (result == LW_DONE && loop->non_finite_steps > 0)
            return diverged(loop, last_step, error);
        if (result != LW_OK || stop_requested())
            return result;
        result = take_step(loop, error);
        if (result != LW_OK)
            return result;
    }
}

struct outcome {
    struct run *run;
    bool finished; /* the first team's, as is the rest */
    bool has_values;
    int64_t position;
    uint64_t last_loss_ns, end_ns;
};

static int train_team(void *context, int index, struct error *error)
{
    struct outcome *outcome = context;
    struct run *run = outcome->run;
    struct loop loop = {
        .run = run, .team = &run->teams[index], .leads = index == 0, .begin_ns = monotonic_ns()};
    int result = take_steps(&loop, error);
    if (result == LW_DONE && update_fetch(loop.team->update, NULL, error) < 0)
        result = -1;
    if (result < 0 && !stop_requested()) {
        stop_request();
        return -1;
    }
    if (loop.leads) {
        outcome->finished = result == LW_DONE;
        outcome->has_values = result >= 0;
        outcome->position = loop.token.position;
        outcome->last_loss_ns = loop.step_start_ns;
        outcome->end_ns = monotonic_ns();
    }
    return 0;
}

static struct time_spent account(const struct outcome *outcome, const struct total_report *total,
                                 const lw_stats *stats)
{
    struct run *run = outcome->run;
    const struct stopwatch *stopwatch = &run->stopwatch;
    lw_waits waits = update_take_waits(run->teams[0].update);
    double last_wait_s = (double)(stats->wait_ns - stopwatch->latest.wait_ns) / 1e9;
    bool rejoined = stats->joins != stopwatch->latest.joins && outcome->has_values;
    struct time_spent spent = {
        .seconds = total->timed_seconds,
        .input_seconds = total->input_wait_seconds,
        .exchange_seconds = total->server_wait_seconds,
        .chore_seconds = (double)stopwatch->chores_ns / 1e9,
        .rejoin_seconds = (double)stopwatch->rejoins_ns / 1e9 + (rejoined ? last_wait_s : 0),
        .stall_seconds = outcome->has_values ? 0 : last_wait_s,
        .for_others_seconds = (double)waits.for_others_ns / 1e9,
        .for_worker_seconds = (double)waits.for_worker_ns / 1e9,
        .for_links_seconds = (double)waits.for_links_ns / 1e9,
        .for_last_seconds = (double)waits.for_last_ns / 1e9,
        .by_others_seconds = (double)waits.by_others_ns / 1e9,
        .shard_cpu_seconds = (double)waits.shard_cpu_ns / 1e9,
        .round_trip_seconds = (double)waits.round_trip_ns / 1e9,
        .io_cpu_seconds = (double)waits.io_cpu_ns / 1e9,
        .io_threads = waits.io_threads,
        .connections = waits.connections,
        .worker = waits.worker,
        .shard = waits.shard,
        .bytes_sent = stats->bytes_sent - stopwatch->start.bytes_sent,
        .bytes_received = stats->bytes_received - stopwatch->start.bytes_received,
        .steps = stopwatch->steps,
        .late_steps = stats->late_steps - stopwatch->start.late_steps,
        .rejoins = stats->joins - stopwatch->start.joins,
    };
    if (run->options->mode == LW_ASYNC && !run->options->max_staleness) {
        /* The only wait for others is for their last batches, once however long the job. */
        double end_s = fmin(spent.for_others_seconds, spent.exchange_seconds);
        spent.seconds -= end_s;
        spent.exchange_seconds -= end_s;
        spent.for_others_seconds = 0;
    }
    snprintf(spent.worker_name, sizeof spent.worker_name, "%s", waits.worker_name);
    return spent;
}

static void report_outcome(struct run *run, const struct outcome *outcome, int64_t steps)
{
    const struct stopwatch *stopwatch = &run->stopwatch;
    lw_stats stats = update_stats(run->teams[0].update);
    struct total_report total = {
        .finished = outcome->finished,
        .steps = steps,
        .loss = run->loss,
        .workers = run->token.world,
        .roster_changed = stopwatch->latest.roster_changes != stopwatch->start.roster_changes,
        .late_steps = stats.late_steps,
        .rejected_steps = stats.rejected_steps,
        .broken_images = dataset_broken(run->task.dataset),
    };
    if (stopwatch->start_ns) {
        int64_t end =
            outcome->finished && !run->reached_top1 ? stats.job_samples : outcome->position;
        int64_t input_ns =
            team_input_wait_ns(&run->teams[0], DATA_TRAIN) - stopwatch->start_input_wait_ns;
        total.timed_images = end > stopwatch->start_position ? end - stopwatch->start_position : 0;
        total.timed_seconds = (double)(outcome->end_ns - stopwatch->start_ns) / 1e9;
        if (stopwatch->from_idle && outcome->finished)
            total.tail_seconds = (double)(outcome->end_ns - outcome->last_loss_ns) / 1e9;
        total.input_wait_seconds = (double)input_ns / 1e9;
        total.server_wait_seconds = (double)(stats.wait_ns - stopwatch->start.wait_ns) / 1e9;
    } else if (outcome->finished) {
        log_info(run->log, "the job is done, and this worker had none of its timed steps");
    }
    run_describe(run);
    report_total(run->report, &total);
    struct time_spent spent = account(outcome, &total, &stats);
    run_conclude(run, &spent);
}

/* The shards keep an unfinished job, but one that lives in this process has only --save. */
static int leave_early(struct run *run, const struct outcome *outcome, struct error *error)
{
    int64_t steps = run->described ? run->token.step + 1 : 0;
    report_outcome(run, outcome, steps);
    if (run->options->servers) {
        log_info(run->log, "leaving on request; the shards keep the job");
        if (run->options->shard.folder && outcome->has_values && steps > 0 &&
            run_save(run, &run->teams[0], error) < 0)
            log_warning(run->log, "the model is only in the checkpoints: %s", error->text);
        return update_leave(run->teams[0].update, error);
    }
    log_info(run->log, "stopping on request after %" PRId64 " steps", steps);
    return steps > 0 ? run_save_last(run, error) : 0;
}

static int miss_end(struct run *run, struct error *error)
{
    if (!run->options->save) {
        log_warning(run->log, "the job ended while this worker was away, so it does not evaluate");
        return 0;
    }
    const char *kept = update_abort(run->teams[0].update);
    return error_set(error,
                     "the job ended while this worker was away, so it has no final values for "
                     "--save; %s%s",
                     kept ? kept : "use another worker's file, or psctl export",
                     kept ? "" : options_job_flag(run->options).text);
}

int run_train(struct run *run, struct error *error)
{
    struct outcome outcome = {.run = run};
    run->loss = NAN;
    int result = crew_run(run->crew, train_team, &outcome, error);
    console_end_progress();
    if (result < 0)
        return -1;
    if (!outcome.finished)
        return leave_early(run, &outcome, error);

    struct update *update = run->teams[0].update;
    report_outcome(run, &outcome,
                   run->reached_top1 ? run->winning_token.step : update_stats(update).job_steps);
    if (!update_is_current(update))
        return miss_end(run, error);
    /* Saving comes first: until the worker finishes, the shards keep the values. */
    if (run_save_last(run, error) < 0)
        return -1;
    for (int i = run->devices.teams - 1; i >= 0; i--) {
        result = update_finish(run->teams[i].update, error);
        if (result < 0)
            return stop_requested() ? 0 : -1;
        if (result == UPDATE_UNSTORED)
            run_fail_later(run, error);
    }
    if (run->task.test_count > 0 && run_evaluate_final(run, error) < 0 && !stop_requested())
        return -1;
    return 0;
}
