/* Letting go of an ended job, and the end of the process. */
#include <stdlib.h>

#include "psd/job/shard_state.h"

void ending_drop_sessions(struct shard *shard)
{
    for (struct session *session = shard->sessions, *next = NULL; session; session = next) {
        next = session->next;
        session_drop(session, false, EXIT_REASON);
    }
}

/* psctl gets a timeout to bring word of the other shards' last files. */
static bool has_job_sessions(const struct shard *shard)
{
    const struct generation *job = &shard->job;
    bool unsettled =
        job->barrier_open && shard->now_ms - job->barrier_done_ms < shard->config.timeout_ms;
    for (const struct session *session = shard->sessions; session; session = session->next) {
        if (session->state >= SESSION_ATTACHED || (unsettled && session_carries_news(session)))
            return true;
    }
    return false;
}

static bool is_at_rest(const struct shard *shard)
{
    return shard->phase == PB__PHASE__ENDED && !shard->job.snapshot && !shard_is_busy(shard) &&
           !has_job_sessions(shard);
}

bool ending_is_held_up(const struct shard *shard)
{
    if (shard->phase == PB__PHASE__READY)
        return shard->job.exit_failed && shard->worker_count == 0;
    return is_at_rest(shard) && custody_holds(shard);
}

/* ---- Termination */

static void begin_termination(struct shard *shard, int status)
{
    if (shard->termination.begun)
        return;
    shard->termination = (struct termination){
        .begun = true,
        .status = status,
        .deadline_ms = shard->now_ms + TERMINATION_MS,
        .old_serial = shard->job.barrier.serial,
    };
    if (shard->config.disk && shard->phase == PB__PHASE__READY && shard->worker_count > 0)
        snapshots_want(shard, true, true);
}

/* A worker that vanished may have told other shards of more steps than this one. Their files then
 * need a partner, even where this shard has nothing new to save. */
static bool needs_last_file(const struct shard *shard, struct point point)
{
    const struct generation *job = &shard->job;
    if (job->evictions > 0)
        return true;
    bool unmoved = point.step == job->start.step && (point.step == 0 || job->restored.job);
    return !unmoved && !catalog_has(&shard->catalog, shard_part(shard, point));
}

/* With workers, the last checkpoint is a barrier like any other. Without them no value changes any
 * more, and each shard writes what it has unasked: see part_serves(). */
static bool is_ready_to_exit(struct shard *shard)
{
    struct termination *termination = &shard->termination;
    bool late = shard->now_ms >= termination->deadline_ms;
    if (!shard->config.disk || !shard_runs(shard))
        return !shard_is_busy(shard);
    bool settled = termination->saved && !shard->job.barrier_open;
    if (shard->worker_count > 0 && !late && !settled)
        return false;
    /* Workers who took their leave may not have carried the barrier. Lost ones saw a shard exit. */
    bool done = settled || (termination->saved && !shard->job.left_in_order);
    if (shard->worker_count == 0 && !done && !termination->tried_alone && !shard->job.snapshot &&
        !shard_is_busy(shard)) {
        termination->tried_alone = true;
        struct point point = shard->job.reached;
        lanes_progress(shard, &point);
        if (shard->phase == PB__PHASE__ENDED)
            custody_retry(shard);
        else if (needs_last_file(shard, point))
            snapshots_begin(shard, (struct barrier){OWN_SERIAL, point, true});
    }
    return !shard_is_busy(shard) && (late || !shard->job.snapshot);
}

/* Without a signal nothing forces the exit, so a job whose last file failed stays, for another try.
 */
static void end_termination(struct shard *shard)
{
    struct termination *termination = &shard->termination;
    struct generation *job = &shard->job;
    bool failed = termination->saved && shard->checkpoint_failure.text[0];
    if (failed && !termination->signalled && shard->phase == PB__PHASE__READY) {
        job->barrier.serial = termination->old_serial;
        job->barrier_open = false;
        job->exit_failed = true;
        job->deserted_ms = shard->stop_idle_ms = 0;
        *termination = (struct termination){0};
        return;
    }
    if (shard->phase == PB__PHASE__ENDED)
        failed = custody_holds(shard);
    if (failed && shard->phase == PB__PHASE__ENDED)
        log_error(shard->log,
                  "discarding the final values of job %016" PRIx64 ", which were not stored",
                  job->start.job);
    if (shard->config.disk && shard->phase == PB__PHASE__READY && shard->worker_count > 0 &&
        !termination->saved)
        log_warning(shard->log, "no checkpoint came about in %d s", TERMINATION_MS / 1000);
    shard->exited = true;
    ending_drop_sessions(shard);
    shard->config.host->exit(shard->config.host, failed ? EXIT_FAILURE : termination->status);
}

/* ---- Events */

static void let_go(struct shard *shard)
{
    bool missed =
        shard->checkpoint_failure.text[0] && shard->config.disk && shard->config.disk->named;
    custody_let_go(shard);
    lifecycle_free(shard);
    if (shard->config.exit_when_done || shard->stop_requested)
        begin_termination(shard, missed ? EXIT_FAILURE : EXIT_SUCCESS);
    else if (!shard->termination.begun)
        log_info(shard->log, "waiting for the next job");
}

/* With no worker to carry the end, psctl does. If it cannot, each shard writes its last file. */
static void stop_without_workers(struct shard *shard)
{
    bool runs = shard->phase == PB__PHASE__READY;
    bool waited = shard->stop_idle_ms >= shard->config.timeout_ms;
    if (!runs || waited || (shard->stops_alone && !shard->job.exit_failed))
        begin_termination(shard, EXIT_SUCCESS);
    else if (shard->config.index == 0 && !shard->stops_alone && !shard->termination.begun)
        lifecycle_end(shard, lifecycle_point(shard));
}

void ending_settle(struct shard *shard)
{
    if (shard->exited)
        return;
    if (shard->stop_requested && shard->worker_count == 0 && shard->phase != PB__PHASE__ENDED)
        stop_without_workers(shard);
    if (is_at_rest(shard) && !custody_holds(shard))
        let_go(shard);
    if (shard->termination.begun && is_ready_to_exit(shard))
        end_termination(shard);
}

void ending_request_stop(struct session *session, const Pb__Stop *stop)
{
    struct shard *shard = session->shard;
    if (!stop->alone)
        snapshots_subscribe(session);
    if (shard->stop_requested)
        return;
    log_info(shard->log, "%s asks to stop", session->name);
    shard->stop_requested = true;
    report_to_followers(shard);
    report_heartbeats(shard); /* it may exit before the next tick */
    shard->stops_alone = stop->alone;
    shard->job.standstill.held_ms = 0;
    if (shard_has_queue(shard)) {
        shard->queue.stopped = true;
        queue_advance(&shard->queue, shard->now_ms);
    }
}

void ending_tick(struct shard *shard, uint64_t awake_ms)
{
    bool idle = shard->stop_requested && shard->worker_count == 0;
    shard->stop_idle_ms = idle ? shard->stop_idle_ms + awake_ms : 0;
    bool deserted = shard->had_workers && shard->worker_count == 0 &&
                    shard->phase != PB__PHASE__EMPTY && shard->phase != PB__PHASE__ENDED;
    for (const struct session *session = shard->sessions; session; session = session->next)
        deserted &= session->state != SESSION_OPEN; /* a worker may be waiting for another shard */
    shard->job.deserted_ms = deserted ? shard->job.deserted_ms + awake_ms : 0;
    if (shard->config.exit_when_done && !shard->termination.begun &&
        shard->job.deserted_ms >= 2 * (uint64_t)shard->config.timeout_ms) {
        log_error(shard->log, "the job is unfinished, and no worker has come back in %g s",
                  2.0 * shard->config.timeout_ms / 1000);
        begin_termination(shard, EXIT_FAILURE);
    }
}

void shard_terminate(struct shard *shard)
{
    begin_termination(shard, EXIT_SUCCESS);
    shard->termination.signalled = true;
    ending_settle(shard);
}
