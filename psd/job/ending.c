#include "psd/job/ending.h"

#include <inttypes.h>
#include <stdlib.h>

static Pb__Phase phase_of(const struct ending *ending)
{
    return ending->roster->generation->phase;
}

static bool has_variables(const struct ending *ending)
{
    return ending->roster->generation->live->job.spec->n_variables > 0;
}

static bool is_busy(const struct ending *ending)
{
    return files_are_busy(ending->barriers->files, ending->barriers->snapshots);
}

void ending_clear_generation(struct ending *ending)
{
    ending->deserted_ms = 0;
    ending->last_file_failed = false;
}

void ending_clear(struct ending *ending)
{
    ending->stop_requested = false;
    ending->closing = (struct job_closing){0};
}

/* psctl gets a timeout to bring word of the other shards' last files. */
static bool has_job_sessions(const struct ending *ending)
{
    const struct newest_barrier *newest = &ending->barriers->newest;
    bool unsettled = newest->open &&
                     ending->env->clock->now_ms - newest->done_ms < ending->env->config->timeout_ms;
    EACH_SESSION(session, ending->barriers->sessions) {
        if (session->joined ||
            (unsettled && session_carries(session, ending->roster->generation->stamp)))
            return true;
    }
    return false;
}

static bool is_at_rest(const struct ending *ending)
{
    return phase_of(ending) == PB__PHASE__ENDED && !ending->barriers->snapshots->filling &&
           !is_busy(ending) && !has_job_sessions(ending) &&
           !fetches_read_shelves(ending->barriers->fetches);
}

bool ending_is_held_up(const struct ending *ending)
{
    if (phase_of(ending) == PB__PHASE__READY)
        return ending->last_file_failed && ending->roster->trainers == 0;
    return is_at_rest(ending) && custody_holds(ending->custody);
}

/* ---- Closing */

static void begin_closing(struct ending *ending, int status)
{
    if (ending->closing.begun)
        return;
    ending->closing = (struct job_closing){
        .begun = true,
        .status = status,
        .deadline_ms = ending->env->clock->now_ms + TERMINATION_MS,
    };
    barriers_mark(ending->barriers);
    if (ending->env->config->disk && phase_of(ending) == PB__PHASE__READY &&
        ending->roster->trainers > 0 && has_variables(ending))
        schedule_want(ending->schedule, true, true);
}

/* A worker that vanished may have told other shards of more steps than this one. Their files then
 * need a partner, even where this shard has nothing new to save. */
static void write_last_file(struct ending *ending)
{
    const struct generation *generation = ending->roster->generation;
    struct point point = generation->reached;
    if (spec_has_calls(generation->live->job.spec)) {
        struct part kept = uploads_part(ending->barriers->fetches->uploads);
        if (kept.count && !catalog_serving(ending->barriers->files->catalog, kept))
            barriers_begin(ending->barriers,
                           (struct barrier){OWN_SERIAL, kept.point, .persist = true});
        return;
    }
    lanes_progress(generation->lanes, &point);
    bool unmoved =
        point.step == generation->start.step && (point.step == 0 || generation->restored.job);
    if (ending->roster->evictions > 0 ||
        !(unmoved ||
          catalog_has(ending->barriers->files->catalog, generation_part(generation, point))))
        barriers_begin(ending->barriers, (struct barrier){OWN_SERIAL, point, .persist = true});
}

/* With workers, the last checkpoint is a barrier like any other. Without them no value changes any
 * more, and each shard writes what it has unasked: see part_serves(). */
static bool is_ready_to_close(struct ending *ending)
{
    const struct barriers *barriers = ending->barriers;
    const struct roster *roster = ending->roster;
    bool late = ending->env->clock->now_ms >= ending->closing.deadline_ms;
    if (!ending->env->config->disk || !generation_runs(roster->generation) ||
        !has_variables(ending))
        return !is_busy(ending);
    bool settled = barriers->tried_since_mark && !barriers->newest.open;
    bool held = spec_is_held(roster->generation->live->job.spec);
    bool attended = roster->trainers > 0 || (held && sessions_have_worker(barriers->sessions, 0));
    if (attended && !late && (!settled || roster->trainers == 0))
        return false;
    /* Workers who took their leave may not have carried the barrier. Lost ones saw a shard exit. */
    bool done = !held && (settled || (barriers->tried_since_mark && !roster->left_in_order));
    if (roster->trainers == 0 && !done && !ending->closing.tried_alone &&
        !barriers->snapshots->filling && !is_busy(ending)) {
        ending->closing.tried_alone = true;
        if (phase_of(ending) == PB__PHASE__ENDED)
            custody_retry(ending->custody);
        else
            write_last_file(ending);
    }
    return !is_busy(ending) && (late || !barriers->snapshots->filling);
}

/* Without a signal nothing forces it, so a job whose last file failed stays for another try. */
bool ending_has_closed(struct ending *ending, int *status)
{
    if (!ending->closing.begun || !is_ready_to_close(ending))
        return false;
    const struct log *log = ending->env->log;
    bool tried = ending->barriers->tried_since_mark, runs = phase_of(ending) == PB__PHASE__READY;
    bool failed = tried && ending->barriers->checkpoint_failure.text[0];
    if (failed && !ending->closing.signalled && runs) {
        barriers_rewind(ending->barriers);
        ending->last_file_failed = true;
        ending->deserted_ms = ending->stop_idle_ms = 0;
        ending->closing = (struct job_closing){0};
        return false;
    }
    if (phase_of(ending) == PB__PHASE__ENDED)
        failed = custody_holds(ending->custody);
    if (failed && phase_of(ending) == PB__PHASE__ENDED)
        log_error(log, "discarding the final values of job %016" PRIx64 ", which were not stored",
                  ending->roster->generation->start.job);
    if (ending->env->config->disk && runs && ending->roster->trainers > 0 && !tried &&
        has_variables(ending))
        log_warning(log, "no checkpoint came about in %d s", TERMINATION_MS / 1000);
    *status = failed ? EXIT_FAILURE : ending->closing.status;
    return true;
}

/* ---- Events */

/* With no worker to carry the end, psctl does. If it cannot, each shard writes its last file. */
bool ending_must_end(struct ending *ending)
{
    if (!ending->stop_requested || ending->roster->trainers > 0 ||
        phase_of(ending) == PB__PHASE__ENDED)
        return false;
    if (phase_of(ending) != PB__PHASE__READY ||
        ending->stop_idle_ms >= ending->env->config->timeout_ms ||
        (ending->stops_alone && !ending->last_file_failed))
        begin_closing(ending, EXIT_SUCCESS);
    return ending->roster->queue && !ending->roster->queue->halted && !ending->stops_alone &&
           !ending->closing.begun;
}

bool ending_lets_go(struct ending *ending)
{
    const struct shard_config *config = ending->env->config;
    if (!is_at_rest(ending) || custody_holds(ending->custody))
        return false;
    bool missed =
        ending->barriers->checkpoint_failure.text[0] && config->disk && config->disk->named;
    custody_let_go(ending->custody);
    if (config->exit_when_done || ending->stop_requested)
        begin_closing(ending, missed ? EXIT_FAILURE : EXIT_SUCCESS);
    else if (!ending->closing.begun)
        log_info(ending->env->log, "waiting for the next job");
    return true;
}

void ending_request_stop(struct ending *ending, bool alone)
{
    ending->stop_requested = true;
    ending->stops_alone = alone;
}

void ending_signal(struct ending *ending)
{
    begin_closing(ending, EXIT_SUCCESS);
    ending->closing.signalled = true;
}

void ending_tick(struct ending *ending, uint64_t awake_ms)
{
    const struct shard_config *config = ending->env->config;
    bool empty = ending->roster->trainers == 0;
    ending->stop_idle_ms = empty && ending->stop_requested ? ending->stop_idle_ms + awake_ms : 0;
    bool deserted = config->exit_when_done && empty && ending->env->budget->had_workers &&
                    phase_of(ending) != PB__PHASE__EMPTY && phase_of(ending) != PB__PHASE__ENDED;
    EACH_SESSION(session, ending->barriers->sessions)
        deserted &= session->joined; /* a worker may be waiting for another shard */
    ending->deserted_ms = deserted ? ending->deserted_ms + awake_ms : 0;
    if (!ending->closing.begun && ending->deserted_ms >= 2 * (uint64_t)config->timeout_ms) {
        log_error(ending->env->log, "the job is unfinished, and no worker has come back in %g s",
                  2.0 * config->timeout_ms / 1000);
        begin_closing(ending, EXIT_FAILURE);
    }
}
