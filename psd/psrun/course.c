#include "psd/psrun/course.h"

#include <string.h>

#include "psd/psrun/awake.h"
#include "psd/psrun/note.h"

struct caller *course_find_task(const struct chief *chief, int task)
{
    struct caller *caller = chief->callers;
    while (caller && caller->task != task)
        caller = caller->next;
    return caller;
}

struct caller *course_reachable(struct caller *caller)
{
    while (caller && (caller->task < 0 || !caller->channel))
        caller = caller->next;
    return caller;
}

void course_enter(struct chief *chief, enum chief_state state)
{
    chief->state = state;
    chief->will_is_stale = true;
    chief->entered_ms = chief->reminded_ms = awake_ms();
}

/* ---- Failures */

void course_note_failure(struct chief *chief, int status, const char *cause)
{
    if (chief->status)
        return;
    chief->status = status;
    error_format(&chief->cause, "%s", cause);
}

void course_stop(struct chief *chief, int status, int number, const char *cause)
{
    if (chief->state >= CHIEF_STOPPING) {
        course_note_failure(chief, status, cause);
        return;
    }
    log_error(&chief->settings->log, "%s; stopping the job", cause);
    course_note_failure(chief, status, cause);
    chief->fatal = true;
    course_enter(chief, CHIEF_STOPPING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "stop", "{si}", "signal", number);
}

void course_worker_ended(struct chief *chief, int rank, int status, const char *how)
{
    if (chief->has_exited[rank] || chief->live_workers == 0)
        return;
    chief->has_exited[rank] = true;
    chief->live_workers--;
    chief->reminded_ms = awake_ms();
    if (status == 0 || chief->state != CHIEF_RUNNING)
        return;
    struct error cause;
    error_format(&cause, "rank %d on %s %s", rank,
                 chief->deal.tasks[rank % chief->deal.task_count].host, how);
    chief->failed_workers++;
    course_note_failure(chief, status, cause.text);
    if (chief->live_workers > 0)
        log_warning(&chief->settings->log, "%s; the job goes on with %d worker%s", cause.text,
                    chief->live_workers, plural((uint64_t)chief->live_workers));
}

void course_break_off(struct chief *chief, int status, const char *cause)
{
    chief->broken = true;
    course_stop(chief, status, SIGTERM, cause);
    if (chief->state == CHIEF_SAVING)
        course_end_shards(chief);
}

void course_lose_shards(struct chief *chief, int status, const char *cause)
{
    const struct deal *deal = &chief->deal;
    if (deal->copies < 2 || !chief->started || chief->broken || chief->roll.fixed ||
        deal_count_live_shards(deal) == 0) {
        course_break_off(chief, status, cause);
        return;
    }
    course_note_failure(chief, status, cause);
    log_warning(&chief->settings->log, "%s; the other shards take over from their copies", cause);
    census_doubt(&chief->census);
}

void course_lose_task(struct chief *chief, int task, const char *reason)
{
    struct deal *deal = &chief->deal;
    bool had_shards = false;
    deal->tasks[task].lost = chief->will_is_stale = true;
    for (int i = 0; i < deal->shard_count; i++) {
        had_shards |= deal->shards[i].task == task;
        deal->shards[i].lost |= deal->shards[i].task == task;
    }
    struct error cause;
    error_format(&cause, "task %d on %s is gone (%s)", task, deal->tasks[task].host, reason);
    if (had_shards)
        course_lose_shards(chief, EXIT_FAILURE, cause.text);
    else if (chief->state != CHIEF_RUNNING)
        course_stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    for (int rank = task; rank < deal->worker_count; rank += deal->task_count)
        course_worker_ended(chief, rank, EXIT_FAILURE, "is gone with its psrun");
}

/* ---- From state to state */

static void send_plans(struct chief *chief)
{
    deal_out(&chief->deal);
    course_enter(chief, CHIEF_PREPARING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "plan", "{sb so si sb si}", "agreed", !chief->secrets_differ,
                  "shards", deal_shards(&chief->deal, caller->task), "count",
                  chief->deal.shard_count, "loopback", chief->deal.host_count == 1, "copies",
                  chief->deal.copies);
}

void course_begin_roll(struct chief *chief)
{
    chief->roll.shard = chief->census.shard =
        (struct probe_target){chief->listener.net, chief->settings, chief->place->trust.secret, ""};
    roll_call(&chief->roll);
}

static void start_workers(struct chief *chief)
{
    const struct deal *deal = &chief->deal;
    log_info(&chief->settings->log, "starting %d worker%s, with %d shard%s, on %d host%s%s",
             deal->worker_count, plural((uint64_t)deal->worker_count), deal->shard_count,
             plural((uint64_t)deal->shard_count), deal->host_count,
             plural((uint64_t)deal->host_count), deal->copies > 1 ? ", with copies" : "");
    chief->live_workers = deal->worker_count;
    chief->started = true;
    course_enter(chief, CHIEF_RUNNING);
    course_begin_roll(chief);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "start", "{so so}", "servers", deal_servers(deal, caller->task),
                  "seats", deal_seats(deal, caller->task));
}

static void give_verdict(struct chief *chief)
{
    const struct log *log = &chief->settings->log;
    const struct deal *deal = &chief->deal;
    for (int i = 0; i < deal->task_count && !chief->fatal && !chief->broken; i++) {
        if (deal->tasks[i].lost)
            log_info(log, "the job went on without task %d on %s", i, deal->tasks[i].host);
    }
    if (chief->failed_workers > 0 && chief->deal.worker_count > 1)
        log_error(log, "%d of %d workers failed. The exit status is %d because %s",
                  chief->failed_workers, chief->deal.worker_count, chief->status,
                  chief->cause.text);
    else if (chief->status && !chief->fatal)
        log_error(log, "the exit status is %d because %s", chief->status, chief->cause.text);
    course_enter(chief, CHIEF_OVER);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "verdict", "{si}", "status", chief->status);
}

bool course_needs_values(const struct chief *chief)
{
    return chief->status || chief->settings->checkpoint_dir;
}

void course_end_shards(struct chief *chief)
{
    course_enter(chief, CHIEF_ENDING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "end", "{sb}", "excused", !course_needs_values(chief));
}

void course_save_next(struct chief *chief)
{
    const struct caller *own = course_find_task(chief, chief->deal.chief);
    json_t *job = json_array_get(chief->unsaved, 0);
    if (job)
        note_send(own->channel, "save", "{so sO}", "servers", deal_servers(&chief->deal, own->task),
                  "job", job);
    else
        course_enter(chief, CHIEF_STORING);
    json_array_remove(chief->unsaved, 0);
}

/* Another shard may still hold the job that this one has let go of. The parts of a job that one
 * shard has are listed together. */
static void on_list(struct probe *probe, Pb__ShardReport *const *jobs, size_t count)
{
    struct chief *chief = CONTAINER_OF(probe, struct chief, lister);
    if (chief->state != CHIEF_SAVING)
        return;
    chief->unsaved = json_pack("[o]", note_text(chief->settings->job));
    for (size_t i = 0; i < count; i++) {
        if (jobs[i]->phase != PB__PHASE__EMPTY &&
            strcmp(jobs[i]->name, chief->settings->job) != 0 &&
            (i == 0 || strcmp(jobs[i]->name, jobs[i - 1]->name) != 0))
            json_array_append_new(chief->unsaved, note_text(jobs[i]->name));
    }
    course_save_next(chief);
}

/* The shards would write a last checkpoint unasked, but only of psctl's do they learn that it is
 * whole. Without that, a job that is requeued often would pile up files. */
static void after_workers(struct chief *chief)
{
    const struct caller *own = course_find_task(chief, chief->deal.chief);
    roll_close(&chief->roll);
    if (!chief->started || chief->broken || !own || !own->channel) {
        course_end_shards(chief);
    } else if (!chief->status || !settings_keep_checkpoints(chief->settings)) {
        course_enter(chief, CHIEF_STORING);
    } else {
        course_enter(chief, CHIEF_SAVING);
        chief->lister.answered = on_list;
        probe_ask(&chief->lister, roll_informant(&chief->roll));
    }
}

bool course_is_settled(const struct chief *chief)
{
    return !chief->succeeded_ms && (chief->broken || chief->retired || !chief->census.doubted_ms);
}

void course_advance(struct chief *chief)
{
    int present = 0, ready = 0, done = 0;
    EACH_TASK(caller, chief) {
        present++;
        ready += caller->ready;
        done += caller->done;
    }
    if (chief->state == CHIEF_GATHERING && present == chief->deal.task_count)
        send_plans(chief);
    else if (chief->state == CHIEF_PREPARING && ready == chief->deal.task_count)
        start_workers(chief);
    if ((chief->state == CHIEF_RUNNING || chief->state == CHIEF_STOPPING) && !chief->live_workers &&
        course_is_settled(chief))
        after_workers(chief);
    if (chief->state == CHIEF_ENDING && done == present)
        give_verdict(chief);
}
