#include "psd/psrun/chief.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/psrun/awake.h"
#include "psd/psrun/course.h"
#include "psd/psrun/note.h"
#include "psd/psrun/shards.h"
#include "psd/psrun/will.h"

#define LINGER_MS 5000
#define LATE_WORKER_REMINDER_MS 60000

/* ---- Notes */

static const char *check_hello(struct chief *chief, int task, int tasks, const char *version)
{
    if (strcmp(version, PSD_VERSION) != 0)
        return "runs another release of psrun; install the same one on all hosts";
    if (task < 0 || task >= tasks || tasks != chief->deal.task_count)
        return "disagrees about the number of tasks";
    if (chief->started && chief->deal.tasks[task].lost)
        return "has been given up, and the job goes on without it";
    if (course_find_task(chief, task))
        return "has the number of another; start only one psrun in each task";
    return chief->state == CHIEF_GATHERING || chief->succeeded_ms
               ? NULL
               : "came after the job was stopped";
}

static bool on_hello(void *owner, json_t *note)
{
    struct caller *caller = owner;
    struct chief *chief = caller->chief;
    struct task said = {0};
    const char *version, *host, *address, *door, *mark;
    int task, tasks;
    if (caller->task >= 0 ||
        json_unpack(note, "{ss si si ss ss ss si si ss}", "version", &version, "task", &task,
                    "tasks", &tasks, "host", &host, "address", &address, "door", &door, "cpus",
                    &said.cpu_mark, "gpus", &said.gpu_mark, "mark", &mark) < 0)
        return false;
    const char *wrong = check_hello(chief, task, tasks, version);
    if (wrong) {
        struct error cause;
        error_format(&cause, "task %d on %.255s %s", task, host, wrong);
        note_send(caller->channel, "refusal", "{so}", "text", note_text(cause.text));
        if (chief->state == CHIEF_GATHERING)
            course_stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
        return true;
    }
    caller->task = task;
    if (chief->succeeded_ms) {
        if (chief->state == CHIEF_STOPPING)
            note_send(caller->channel, "stop", "{si}", "signal", SIGTERM);
        if (chief->retired)
            note_send(caller->channel, "retire", "{}");
        return true;
    }
    /* The address that it came from is one that works, on whichever interface. */
    struct address peer = {0};
    if (!*address && strcmp(host, chief->place->host) != 0 &&
        address_parse(&peer, caller->channel->peer, &(struct error){0}) == 0)
        address = peer.host;
    snprintf(said.host, sizeof said.host, "%s", host);
    snprintf(said.address, sizeof said.address, "%s", address);
    snprintf(said.door, sizeof said.door, "%s", door);
    char own_mark[TRUST_TEXT_BYTES];
    trust_mark(&chief->place->trust, own_mark);
    chief->secrets_differ |= !*mark || strcmp(mark, own_mark) != 0;
    chief->deal.tasks[task] = said;
    return true;
}

static bool on_ready(void *owner, json_t *note)
{
    struct caller *caller = owner;
    struct deal *deal = &caller->chief->deal;
    json_t *ports = json_object_get(note, "ports");
    for (int i = 0, own = 0; i < deal->shard_count; i++) {
        if (deal->shards[i].task == caller->task)
            deal->shards[i].port = (int)json_integer_value(json_array_get(ports, (size_t)own++));
    }
    json_int_t door = json_integer_value(json_object_get(note, "door"));
    deal->tasks[caller->task].door_port = door > 0 ? (int)door : 0;
    caller->ready = true;
    return true;
}

static bool on_exited(void *owner, json_t *note)
{
    struct caller *caller = owner;
    const struct deal *deal = &caller->chief->deal;
    const char *how;
    int rank, status;
    if (json_unpack(note, "{si si ss}", "worker", &rank, "status", &status, "how", &how) < 0 ||
        rank < 0 || rank >= deal->worker_count || rank % deal->task_count != caller->task)
        return false;
    course_worker_ended(caller->chief, rank, status, how);
    return true;
}

static bool on_fault(void *owner, json_t *note)
{
    struct chief *chief = ((struct caller *)owner)->chief;
    const char *text;
    int status, fatal, number;
    if (json_unpack(note, "{si sb si ss}", "status", &status, "fatal", &fatal, "signal", &number,
                    "text", &text) < 0)
        return false;
    if (fatal)
        course_stop(chief, status, number, text);
    else
        course_note_failure(chief, status, text);
    return true;
}

static bool on_abandon(void *owner, json_t *note)
{
    struct chief *chief = ((struct caller *)owner)->chief;
    const char *text;
    int shard, status;
    if (json_unpack(note, "{si si ss}", "shard", &shard, "status", &status, "text", &text) < 0 ||
        shard < 0 || shard >= chief->deal.shard_count)
        return false;
    if (!chief->deal.shards[shard].lost) {
        chief->deal.shards[shard].lost = true;
        course_lose_shards(chief, status, text);
    }
    return true;
}

static bool on_saved(void *owner, json_t *note UNUSED)
{
    struct chief *chief = ((struct caller *)owner)->chief;
    if (chief->state == CHIEF_SAVING)
        course_save_next(chief);
    return true;
}

static bool on_interrupt(void *owner, json_t *note UNUSED)
{
    ((struct caller *)owner)->chief->interrupted = true;
    return true;
}

static bool on_done(void *owner, json_t *note UNUSED)
{
    ((struct caller *)owner)->done = true;
    return true;
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    static const struct note_handler greeting[] = {{"hello", on_hello}, {0}};
    static const struct note_handler later[] = {
        {"ready", on_ready},         {"exited", on_exited},
        {"fault", on_fault},         {"abandon", on_abandon},
        {"saved", on_saved},         {"done", on_done},
        {"interrupt", on_interrupt}, {0},
    };
    struct caller *caller = owner;
    int result = note_receive(caller->task < 0 ? greeting : later, caller, frame, error);
    caller->chief->will_is_stale |= frame->type == MESSAGE_LAUNCH;
    course_advance(caller->chief);
    return result;
}

/* ---- Connections */

static void forget(struct chief *chief, struct caller *caller)
{
    struct caller **link = &chief->callers;
    while (*link != caller)
        link = &(*link)->next;
    *link = caller->next;
    free(caller);
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct caller *caller = owner;
    struct chief *chief = caller->chief;
    caller->channel = NULL;
    if (caller->task < 0) {
        forget(chief, caller);
        return;
    }
    if (caller->done)
        return;
    course_lose_task(chief, caller->task, reason);
    course_advance(chief);
}

static void accept_caller(struct listener *listener, struct channel *channel)
{
    static const struct channel_handler handler = {.receive = receive, .lost = lose};
    struct chief *chief = CONTAINER_OF(listener, struct chief, listener);
    struct caller *caller = malloc(sizeof *caller);
    if (!caller) {
        channel_close(channel);
        return;
    }
    *caller = (struct caller){chief, chief->callers, channel, -1, -1, .since_ms = awake_ms()};
    chief->callers = caller;
    struct secret *key = trust_door_key(&chief->place->trust, chief->place->doors[0].port);
    channel_start(channel, SIDE_SERVER, key, &handler, caller);
}

static void check_caller(struct caller *caller)
{
    uint64_t limit_ms = settings_silence_ms(caller->chief->settings);
    if (caller->task < 0 ? awake_ms() - caller->since_ms < HANDSHAKE_TIMEOUT_MS
                         : awake_silence_ms(caller->channel, &caller->heard_ms) < limit_ms)
        return;
    struct error reason;
    error_format(&reason, "silent for %g s", (double)limit_ms / 1000);
    channel_close(caller->channel);
    lose(caller, LOSS_BROKEN, reason.text);
}

void chief_send_heartbeats(struct chief *chief)
{
    EACH_TASK(caller, chief)
        note_send_heartbeat(caller->channel);
    roll_send_heartbeats(&chief->roll);
}

/* ---- Waits */

static void on_report(struct roll *roll, struct followed_job *job, const Pb__ShardReport *report)
{
    struct chief *chief = CONTAINER_OF(roll, struct chief, roll);
    chief->will_is_stale |= roll->fixed;
    int live = chief->live_workers, started = chief->deal.worker_count;
    struct error cause;
    if (chief->state == CHIEF_RUNNING && !chief->succeeded_ms &&
        roll_check_quorum(job, report, live, started, &cause) < 0)
        course_stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    chief->retired |= report->stopping && roll->stopped && job_name_is_default(report->name);
    EACH_TASK(caller, chief) {
        if (chief->retired)
            note_send(caller->channel, "retire", "{}");
        if (!roll->attended && live < started)
            note_send(caller->channel, "idle", "{}");
    }
}

static bool is_time_to_remind(struct chief *chief, uint64_t period_ms)
{
    if (awake_ms() - chief->reminded_ms < period_ms)
        return false;
    chief->reminded_ms = awake_ms();
    return true;
}

static void check_gathering(struct chief *chief)
{
    int task = 0;
    while (course_find_task(chief, task))
        task++;
    struct error cause;
    uint64_t waited_ms = awake_ms() - chief->entered_ms;
    if (waited_ms >= settings_start_ms(chief->settings)) {
        error_format(&cause, "task %d has not reached %s, port %u, in %g s; see its own errors",
                     task, chief->place->host, chief->place->doors[0].port,
                     (double)settings_start_ms(chief->settings) / 1000);
        course_stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    } else if (is_time_to_remind(chief, REMINDER_MS)) {
        log_info(&chief->settings->log, "waiting for task %d", task);
    }
}

static void check_regrouping(struct chief *chief)
{
    uint64_t limit_ms = settings_regroup_ms(chief->settings);
    bool late = awake_ms() - chief->succeeded_ms >= limit_ms, all = true;
    struct error reason;
    error_format(&reason, "it has not turned to task %d in %g s", chief->deal.chief,
                 (double)limit_ms / 1000);
    for (int task = 0; task < chief->deal.task_count; task++) {
        if (chief->deal.tasks[task].lost || course_find_task(chief, task))
            continue;
        all = false;
        if (late)
            course_lose_task(chief, task, reason.text);
        else if (is_time_to_remind(chief, REMINDER_MS))
            log_info(&chief->settings->log, "waiting for task %d", task);
    }
    if (!all)
        return;
    chief->succeeded_ms = 0;
    log_info(&chief->settings->log, "all remaining tasks have turned to task %d",
             chief->deal.chief);
}

static void dismiss_workers(struct chief *chief)
{
    EACH_TASK(caller, chief) {
        for (int rank = caller->task; rank < chief->deal.worker_count;
             rank += chief->deal.task_count) {
            const char *reason = roll_dismissal(&chief->roll, rank);
            if (reason && !chief->has_exited[rank])
                note_send(caller->channel, "dismiss", "{si ss}", "worker", rank, "reason", reason);
        }
    }
}

static void check_running(struct chief *chief)
{
    const struct deal *deal = &chief->deal;
    roll_call(&chief->roll);
    dismiss_workers(chief);
    if (!chief->live_workers)
        return;
    bool some_are_done = chief->live_workers + chief->failed_workers < deal->worker_count;
    if (!(some_are_done || chief->roll.stopped) ||
        !is_time_to_remind(chief, LATE_WORKER_REMINDER_MS))
        return;
    int rank = 0;
    while (chief->has_exited[rank])
        rank++;
    log_info(&chief->settings->log,
             "%d of %d workers have yet to exit, such as rank %d on %s. If they hang, send psrun "
             "a signal",
             chief->live_workers, deal->worker_count, rank,
             deal->tasks[rank % deal->task_count].host);
}

static void check_storing(struct chief *chief)
{
    const char *failure = chief->outcome.failure.text;
    bool needed = course_needs_values(chief), hurried = chief->interrupted || chief->broken;
    bool settled = outcome_tick(&chief->outcome, needed, hurried);
    if (*failure && needed)
        course_note_failure(chief, EXIT_FAILURE, failure);
    else if (*failure && settled)
        log_warning(&chief->settings->log, "%s. Only what the workers have saved is kept", failure);
    if (settled)
        course_end_shards(chief);
}

void chief_tick(struct chief *chief)
{
    if (!chief->entered_ms)
        course_enter(chief, CHIEF_GATHERING);
    for (struct caller *caller = chief->callers, *next = NULL; caller; caller = next) {
        next = caller->next;
        if (caller->channel)
            check_caller(caller);
    }
    if (chief->state == CHIEF_SAVING && !chief->unsaved && !probe_is_open(&chief->lister))
        course_enter(chief, CHIEF_STORING);
    struct error cause;
    if (chief->state < CHIEF_ENDING && !chief->broken && !chief->retired &&
        census_tick(&chief->census, &cause) < 0)
        course_break_off(chief, EXIT_FAILURE, cause.text);
    if (chief->state == CHIEF_STORING && course_is_settled(chief))
        check_storing(chief);
    if (chief->will_is_stale && chief->started && chief->state < CHIEF_ENDING)
        will_send(chief);
    if (awake_ms() - chief->second_ms < 1000)
        return;
    chief->second_ms = awake_ms();
    if (chief->succeeded_ms)
        check_regrouping(chief);
    if (chief->state == CHIEF_GATHERING)
        check_gathering(chief);
    else if (chief->state == CHIEF_RUNNING)
        check_running(chief);
    else if (chief->state >= CHIEF_SAVING && chief->state < CHIEF_OVER &&
             !chief->outcome.unstored && is_time_to_remind(chief, REMINDER_MS))
        log_info(&chief->settings->log, "waiting for the shards to store the job and exit");
    course_advance(chief);
}

bool chief_lingers(const struct chief *chief)
{
    return chief->state == CHIEF_OVER && course_reachable(chief->callers) &&
           awake_ms() - chief->entered_ms < LINGER_MS;
}

int chief_succeed(struct chief *chief, json_t *will, const char *reason, struct error *error)
{
    int testator;
    if (!will_read(chief, will, &testator))
        return error_set(error, "its predecessor does not speak as this psrun does");
    chief->started = true;
    chief->succeeded_ms = awake_ms();
    course_enter(chief, chief->fatal ? CHIEF_STOPPING : CHIEF_RUNNING);
    course_lose_task(chief, testator, reason);
    course_begin_roll(chief);
    json_t *servers = deal_servers(&chief->deal, chief->deal.chief);
    if (servers && chief->state == CHIEF_RUNNING)
        log_info(&chief->settings->log, "on %s, watch it with: psctl status%s", chief->place->host,
                 shards_psctl_flags(&chief->place->trust, json_string_value(servers),
                                    chief->settings->job));
    json_decref(servers);
    return 0;
}

int chief_init(struct chief *chief, struct error *error)
{
    struct deal *deal = &chief->deal;
    const struct settings *settings = chief->settings;
    chief->listener.accepted = accept_caller;
    chief->roll.heard = on_report;
    chief->roll.deal = chief->census.deal = deal;
    chief->outcome = (struct outcome){
        .net = chief->listener.net, .settings = settings, .place = chief->place, .deal = deal};
    deal->task_count = chief->place->tasks;
    deal->chief = chief->place->task;
    deal->shard_count = (int)settings->shards;
    deal->copies = (int)settings->copies;
    deal->worker_count = settings->workers ? (int)settings->workers : deal->task_count;
    if (deal->worker_count > MAX_WORKERS)
        return error_set(error, "%d tasks are more than the limit of %d workers; set --workers",
                         deal->task_count, MAX_WORKERS);
    deal->tasks = calloc((size_t)deal->task_count, sizeof *deal->tasks);
    return deal->tasks ? outcome_init(&chief->outcome, error) : error_set(error, "out of memory");
}
