#include "psd/psrun/roll.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/psrun/awake.h"

struct followed_job {
    struct roll *roll;
    struct followed_job *next;
    char name[MAX_JOB_NAME_BYTES + 1];
    struct probe probe;
    bool stopping, unfinished, attended, manned; /* as its last report says */
    uint64_t short_since_ms; /* unless 0: since then the first step has lacked workers */
};

/* -1 for a worker that no psrun has started. See net_process_name(). */
static int rank_of(const Pb__WorkerReport *worker)
{
    static const char word[] = " rank ";
    const char *found = strstr(worker->name, word);
    long rank = found ? strtol(found + strlen(word), NULL, 10) : -1;
    return rank >= 0 && rank < MAX_WORKERS ? (int)rank : -1;
}

static void set_empty(struct roll *roll, bool empty)
{
    if (!empty)
        roll->empty_since_ms = 0;
    else if (!roll->empty_since_ms)
        roll->empty_since_ms = awake_ms();
}

/* Stopping one job stops the launch only if no other goes on. */
static void sum_up(struct roll *roll, bool stopping)
{
    bool goes_on = false, manned = false;
    roll->unfinished = roll->attended = false;
    for (const struct followed_job *job = roll->jobs; job; job = job->next) {
        goes_on |= job->unfinished && !job->stopping;
        manned |= job->manned;
        roll->unfinished |= job->unfinished;
        roll->attended |= job->attended;
    }
    roll->stopped = (roll->stopped || stopping) && !goes_on;
    set_empty(roll, !manned);
}

/* The shard's user may stop the job `default` at any time, and psrun's own is bound to come. */
static bool is_expected(const struct followed_job *job)
{
    return job_name_is_default(job->name) || strcmp(job->name, job->roll->shard.settings->job) == 0;
}

static void on_report(struct probe *probe, Pb__ShardReport *const *reports, size_t count UNUSED)
{
    struct followed_job *job = CONTAINER_OF(probe, struct followed_job, probe);
    struct roll *roll = job->roll;
    const Pb__ShardReport *report = *reports;
    if (report->stopping && !job->stopping && !roll->stopped) {
        roll->empty_since_ms = 0;
        memset(roll->outside, true, sizeof roll->outside);
    }
    for (size_t i = 0; i < report->n_workers; i++) {
        int rank = rank_of(report->workers[i]);
        roll->fixed |= report->workers[i]->rank > 0;
        if (rank >= 0)
            roll->outside[rank] = report->workers[i]->expelled;
    }
    job->stopping = report->stopping;
    job->unfinished = report->phase == PB__PHASE__READY || report->phase == PB__PHASE__LOADING;
    job->attended = report->n_workers > 0;
    job->manned = report->worker_count > 0;
    sum_up(roll, report->stopping);
    if (report->phase == PB__PHASE__EMPTY && !is_expected(job))
        probe_close(probe);
    roll->heard(roll, job, report);
}

static void follow(struct roll *roll, const char *name)
{
    struct followed_job *job = roll->jobs;
    while (job && strcmp(job->name, name) != 0)
        job = job->next;
    if (!job && (job = malloc(sizeof *job))) {
        *job = (struct followed_job){roll, roll->jobs, .probe = {on_report, job->name, true}};
        snprintf(job->name, sizeof job->name, "%s", name);
        roll->jobs = job;
    }
    if (job && !job->probe.channel)
        probe_ask(&job->probe, &roll->shard);
}

static void on_list(struct probe *probe, Pb__ShardReport *const *reports, size_t count)
{
    struct roll *roll = CONTAINER_OF(probe, struct roll, lister);
    roll->knows_set |= probe->in_set;
    roll->astray = roll->knows_set && !probe->in_set;
    for (size_t i = 0; i < count; i++) {
        if (reports[i]->phase != PB__PHASE__EMPTY)
            follow(roll, reports[i]->name);
    }
}

const struct probe_target *roll_informant(struct roll *roll)
{
    const struct deal *deal = roll->deal;
    bool failed = roll->knows_set && !probe_is_open(&roll->lister) && roll->lister.failed;
    if (failed || roll->astray || deal->shards[roll->informant].lost) {
        probe_close(&roll->lister);
        roll->informant = deal_next_shard(deal, roll->informant);
        roll->astray = roll->lister.failed = false;
    }
    deal_address(deal, roll->informant, roll->shard.address);
    return &roll->shard;
}

void roll_call(struct roll *roll)
{
    roll_informant(roll);
    if (!roll->lister.channel)
        set_empty(roll, roll->stopped);
    roll->lister.answered = on_list;
    roll->lister.stays = true;
    probe_ask(&roll->lister, &roll->shard);
    follow(roll, DEFAULT_JOB);
    follow(roll, roll->shard.settings->job);
    for (struct followed_job *job = roll->jobs; job; job = job->next) {
        if (job->probe.channel || job->unfinished || job->attended)
            probe_ask(&job->probe, &roll->shard);
    }
}

void roll_send_heartbeats(struct roll *roll)
{
    probe_send_heartbeat(&roll->lister);
    for (struct followed_job *job = roll->jobs; job; job = job->next)
        probe_send_heartbeat(&job->probe);
}

void roll_close(struct roll *roll)
{
    probe_close(&roll->lister);
    for (struct followed_job *job = roll->jobs; job; job = job->next)
        probe_close(&job->probe);
}

/* A recovery also holds a step, but only for one timeout. */
int roll_check_quorum(struct followed_job *job, const Pb__ShardReport *report, int live,
                      int started, struct error *error)
{
    int joined = (int)report->worker_count, missing = (int)report->quorum_missing;
    bool some_ended = live < started;
    if (job->stopping || missing == 0 || joined + missing <= live ||
        (!some_ended && joined < live)) {
        job->short_since_ms = 0;
        return 0;
    }
    if (!job->short_since_ms)
        job->short_since_ms = awake_ms();
    bool certain = some_ended && report->point && report->point->step == 0;
    if (!certain &&
        awake_ms() - job->short_since_ms < 3 * job->roll->shard.settings->timeout_ms / 2)
        return 0;
    return error_set(error, "the first step waits for %d workers, but only %d %s", joined + missing,
                     live,
                     some_ended ? "can still come"
                                : "are started; let the program leave its number of workers to "
                                  "PSD_WORKERS");
}

const char *roll_dismissal(const struct roll *roll, int rank)
{
    const struct settings *settings = roll->shard.settings;
    uint64_t empty_ms = roll->empty_since_ms ? awake_ms() - roll->empty_since_ms : 0;
    bool over = roll->stopped || !roll->unfinished;
    if (roll->outside[rank] && over && empty_ms >= settings->timeout_ms)
        return "the job has ended without it";
    if (empty_ms < settings->step_timeout_ms)
        return NULL;
    if (roll->stopped)
        return "it has outlasted 'psctl stop' by --step-timeout";
    return roll->outside[rank] ? "it was evicted, and has not come back in --step-timeout" : NULL;
}
