#include "psd/psrun/chief.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/psrun/awake.h"
#include "psd/psrun/note.h"

#define LINGER_MS 5000
#define LATE_WORKER_REMINDER_MS 60000

/* A connection, and after its hello a task. A task stays on the list when it is lost. */
struct caller {
    struct chief *chief;
    struct caller *next;
    struct channel *channel;
    int task; /* -1 before the hello */
    bool ready, done;
    uint64_t since_ms, heard_ms;
};

static struct caller *find_task(const struct chief *chief, int task)
{
    struct caller *caller = chief->callers;
    while (caller && caller->task != task)
        caller = caller->next;
    return caller;
}

/* The first task from `caller` on that can still be told something. */
static struct caller *reachable(struct caller *caller)
{
    while (caller && (caller->task < 0 || !caller->channel))
        caller = caller->next;
    return caller;
}

#define EACH_TASK(caller, chief)                                                                   \
    for (struct caller * (caller) = reachable((chief)->callers); (caller);                         \
         (caller) = reachable((caller)->next))

static void enter(struct chief *chief, enum chief_state state)
{
    chief->state = state;
    chief->entered_ms = chief->reminded_ms = awake_ms();
}

/* ---- Failures */

/* Later failures mostly follow from the first, so that one gives the status. */
static void note_failure(struct chief *chief, int status, const char *cause)
{
    if (chief->status)
        return;
    chief->status = status;
    error_format(&chief->cause, "%s", cause);
}

/* `number` is the signal for the workers, or 0 if the scheduler has sent one to all processes. */
static void stop(struct chief *chief, int status, int number, const char *cause)
{
    if (chief->state >= CHIEF_STOPPING) {
        note_failure(chief, status, cause);
        return;
    }
    log_error(&chief->settings->log, "%s; stopping the job", cause);
    note_failure(chief, status, cause);
    chief->fatal = true;
    enter(chief, CHIEF_STOPPING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "stop", "{si}", "signal", number);
}

static void worker_ended(struct chief *chief, int rank, int status, const char *how)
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
    note_failure(chief, status, cause.text);
    if (chief->live_workers > 0)
        log_warning(&chief->settings->log, "%s; the job goes on with %d worker%s", cause.text,
                    chief->live_workers, plural((uint64_t)chief->live_workers));
}

/* ---- From state to state */

static void send_plans(struct chief *chief)
{
    deal_out(&chief->deal);
    enter(chief, CHIEF_PREPARING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "plan", "{sb so si sb}", "agreed", !chief->secrets_differ,
                  "shards", deal_shards(&chief->deal, caller->task), "count",
                  chief->deal.shard_count, "loopback", chief->deal.host_count == 1);
}

static void start_workers(struct chief *chief)
{
    const struct deal *deal = &chief->deal;
    log_info(&chief->settings->log, "starting %d worker%s, with %d shard%s, on %d host%s",
             deal->worker_count, plural((uint64_t)deal->worker_count), deal->shard_count,
             plural((uint64_t)deal->shard_count), deal->host_count,
             plural((uint64_t)deal->host_count));
    chief->live_workers = deal->worker_count;
    chief->started = true;
    enter(chief, CHIEF_RUNNING);
    chief->roll.shard =
        (struct probe_target){chief->listener.net, chief->settings, chief->place->trust.secret, ""};
    deal_address(deal, 0, 0, chief->roll.shard.address);
    roll_call(&chief->roll);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "start", "{so so}", "servers", deal_servers(deal, caller->task),
                  "seats", deal_seats(deal, caller->task));
}

static void give_verdict(struct chief *chief)
{
    const struct log *log = &chief->settings->log;
    if (chief->failed_workers > 0 && chief->deal.worker_count > 1)
        log_error(log, "%d of %d workers failed. The exit status is %d because %s",
                  chief->failed_workers, chief->deal.worker_count, chief->status,
                  chief->cause.text);
    else if (chief->status && !chief->fatal)
        log_error(log, "the exit status is %d because %s", chief->status, chief->cause.text);
    enter(chief, CHIEF_OVER);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "verdict", "{si}", "status", chief->status);
}

/* Default checkpoints are no result that the user has asked for, if every worker is content. */
static bool needs_values(const struct chief *chief)
{
    return chief->status || chief->settings->checkpoint_dir;
}

static void end_shards(struct chief *chief)
{
    enter(chief, CHIEF_ENDING);
    EACH_TASK(caller, chief)
        note_send(caller->channel, "end", "{sb}", "excused", !needs_values(chief));
}

static void save_next(struct chief *chief)
{
    const struct caller *first = find_task(chief, 0);
    json_t *job = json_array_get(chief->unsaved, 0);
    if (job)
        note_send(first->channel, "save", "{so sO}", "servers", deal_servers(&chief->deal, 0),
                  "job", job);
    else
        enter(chief, CHIEF_STORING);
    json_array_remove(chief->unsaved, 0);
}

/* Another shard may still hold the job that shard 0 has let go of. */
static void on_list(struct probe *probe, Pb__ShardReport *const *jobs, size_t count)
{
    struct chief *chief = CONTAINER_OF(probe, struct chief, lister);
    chief->unsaved = json_array();
    for (size_t i = 0; i < count; i++) {
        if (jobs[i]->phase != PB__PHASE__EMPTY || strcmp(jobs[i]->name, chief->settings->job) == 0)
            json_array_append_new(chief->unsaved, note_text(jobs[i]->name));
    }
    save_next(chief);
}

/* The shards would write a last checkpoint unasked, but only of psctl's do they learn that it is
 * whole. Without that, a job that is requeued often would pile up files. */
static void after_workers(struct chief *chief)
{
    const struct caller *first = find_task(chief, 0);
    roll_close(&chief->roll);
    if (!chief->started || chief->lost_a_shard || !first || !first->channel) {
        end_shards(chief);
    } else if (!chief->status || !settings_keep_checkpoints(chief->settings)) {
        enter(chief, CHIEF_STORING);
    } else {
        enter(chief, CHIEF_SAVING);
        probe_ask(&chief->lister, &chief->roll.shard);
    }
}

/* Runs after every event. */
static void advance(struct chief *chief)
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
    if ((chief->state == CHIEF_RUNNING || chief->state == CHIEF_STOPPING) && !chief->live_workers)
        after_workers(chief);
    if (chief->state == CHIEF_ENDING && done == present)
        give_verdict(chief);
}

/* ---- Notes */

static const char *check_hello(struct chief *chief, int task, int tasks, const char *version)
{
    if (strcmp(version, PSD_VERSION) != 0)
        return "runs another release of psrun; install the same one on all hosts";
    if (task < 0 || task >= tasks || tasks != chief->deal.task_count)
        return "disagrees about the number of tasks";
    if (find_task(chief, task))
        return "has the number of another; start only one psrun in each task";
    return chief->state == CHIEF_GATHERING ? NULL : "came after the job was stopped";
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
            stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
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
    caller->task = task;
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
    worker_ended(caller->chief, rank, status, how);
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
        stop(chief, status, number, text);
    else
        note_failure(chief, status, text);
    return true;
}

static bool on_saved(void *owner, json_t *note UNUSED)
{
    struct chief *chief = ((struct caller *)owner)->chief;
    if (chief->state == CHIEF_SAVING)
        save_next(chief);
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
        {"ready", on_ready},
        {"exited", on_exited},
        {"fault", on_fault},
        {"saved", on_saved},
        {"done", on_done},
        {"interrupt", on_interrupt},
        {0},
    };
    struct caller *caller = owner;
    int result = note_receive(caller->task < 0 ? greeting : later, caller, frame, error);
    advance(caller->chief);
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

/* Its children die with it. The job can do without workers, but nobody can replace a shard. */
static void lose(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct caller *caller = owner;
    struct chief *chief = caller->chief;
    const struct deal *deal = &chief->deal;
    caller->channel = NULL;
    if (caller->task < 0) {
        forget(chief, caller);
        return;
    }
    if (caller->done)
        return;
    for (int i = 0; i < deal->shard_count; i++)
        chief->lost_a_shard |= deal->shards[i].task == caller->task;
    struct error cause;
    error_format(&cause, "task %d on %s is gone (%s)", caller->task, deal->tasks[caller->task].host,
                 reason);
    if (chief->lost_a_shard || chief->state != CHIEF_RUNNING)
        stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    for (int rank = caller->task; rank < deal->worker_count; rank += deal->task_count)
        worker_ended(chief, rank, EXIT_FAILURE, "is gone with its psrun");
    advance(chief);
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
    *caller = (struct caller){chief, chief->callers, channel, -1, .since_ms = awake_ms()};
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
    int live = chief->live_workers, started = chief->deal.worker_count;
    struct error cause;
    if (chief->state == CHIEF_RUNNING && roll_check_quorum(job, report, live, started, &cause) < 0)
        stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    EACH_TASK(caller, chief) {
        if (report->stopping && roll->stopped && job_name_is_default(report->name))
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
    while (find_task(chief, task))
        task++;
    struct error cause;
    uint64_t waited_ms = awake_ms() - chief->entered_ms;
    if (waited_ms >= settings_start_ms(chief->settings)) {
        error_format(&cause, "task %d has not reached %s, port %u, in %g s; see its own errors",
                     task, chief->place->host, chief->place->doors[0].port,
                     (double)settings_start_ms(chief->settings) / 1000);
        stop(chief, EXIT_FAILURE, SIGTERM, cause.text);
    } else if (is_time_to_remind(chief, REMINDER_MS)) {
        log_info(&chief->settings->log, "waiting for task %d", task);
    }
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
    bool needed = needs_values(chief), hurried = chief->interrupted || chief->lost_a_shard;
    bool settled = outcome_tick(&chief->outcome, needed, hurried);
    if (*failure && needed)
        note_failure(chief, EXIT_FAILURE, failure);
    else if (*failure && settled)
        log_warning(&chief->settings->log, "%s. Only what the workers have saved is kept", failure);
    if (settled)
        end_shards(chief);
}

void chief_tick(struct chief *chief)
{
    if (!chief->entered_ms)
        enter(chief, CHIEF_GATHERING);
    for (struct caller *caller = chief->callers, *next = NULL; caller; caller = next) {
        next = caller->next;
        if (caller->channel)
            check_caller(caller);
    }
    if (chief->state == CHIEF_SAVING && !chief->unsaved && !probe_is_open(&chief->lister))
        enter(chief, CHIEF_STORING);
    if (chief->state == CHIEF_STORING)
        check_storing(chief);
    if (awake_ms() - chief->second_ms < 1000)
        return;
    chief->second_ms = awake_ms();
    if (chief->state == CHIEF_GATHERING)
        check_gathering(chief);
    else if (chief->state == CHIEF_RUNNING)
        check_running(chief);
    else if (chief->state >= CHIEF_SAVING && chief->state < CHIEF_OVER &&
             !chief->outcome.unstored && is_time_to_remind(chief, REMINDER_MS))
        log_info(&chief->settings->log, "waiting for the shards to store the job and exit");
    advance(chief);
}

bool chief_lingers(const struct chief *chief)
{
    return chief->state == CHIEF_OVER && reachable(chief->callers) &&
           awake_ms() - chief->entered_ms < LINGER_MS;
}

int chief_init(struct chief *chief, struct error *error)
{
    struct deal *deal = &chief->deal;
    const struct settings *settings = chief->settings;
    chief->listener.accepted = accept_caller;
    chief->roll.heard = on_report;
    chief->lister.answered = on_list;
    chief->outcome = (struct outcome){
        .net = chief->listener.net, .settings = settings, .place = chief->place, .deal = deal};
    deal->task_count = chief->place->tasks;
    deal->shard_count = (int)settings->shards;
    deal->worker_count = settings->workers ? (int)settings->workers : deal->task_count;
    if (deal->worker_count > MAX_WORKERS)
        return error_set(error, "%d tasks are more than the limit of %d workers; set --workers",
                         deal->task_count, MAX_WORKERS);
    deal->tasks = calloc((size_t)deal->task_count, sizeof *deal->tasks);
    return deal->tasks ? outcome_init(&chief->outcome, error) : error_set(error, "out of memory");
}
