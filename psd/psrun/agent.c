#include "psd/psrun/agent.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "psd/psrun/note.h"
#include "psd/psrun/seat.h"

#define REDIAL_MS 200
#define ANSWER_MS 5000 /* for a door or a shard */
#define WORKER_GRACE_MS 15000
#define SHARD_GRACE_MS 120000 /* it may be writing a checkpoint */
#define MAX_RESTARTS 3

/* A shard that `psctl stop` or the scheduler ended is followed by the rest of the job within this.
 */
#define RESTART_DELAY_MS 1000

static uint64_t now_ms(const struct agent *agent)
{
    return uv_now(&agent->net->loop);
}

/* ---- Stopping */

/* With a `number` of 0, the child has its signal from the scheduler. */
static void ask_to_stop(const struct agent *agent, struct child *child, int number,
                        uint64_t grace_ms)
{
    if (!child->signalled && number) {
        child_signal(child, number);
        child_signal(child, SIGCONT);
    }
    child->signalled = true;
    if (!child->kill_at_ms)
        child->kill_at_ms = now_ms(agent) + grace_ms;
}

static void stop_workers(struct agent *agent, int number)
{
    agent->stopping = true;
    agent->preparing = false;
    for (size_t i = 0; i < agent->worker_count; i++)
        ask_to_stop(agent, &agent->workers[i].child, number, WORKER_GRACE_MS);
}

static void report_fault(struct agent *agent, int status, bool fatal, int number, const char *text)
{
    agent->status = agent->status ? agent->status : status; /* in case there is no verdict */
    note_send(agent->connected ? agent->channel : NULL, "fault", "{si sb si so}", "status", status,
              "fatal", fatal, "signal", number, "text", note_text(text));
    if (fatal)
        stop_workers(agent, number);
}

static void fail(struct agent *agent, int status, struct error *error)
{
    if (agent->place->tasks > 1)
        error_prepend(error, "%s", agent->place->host);
    report_fault(agent, status, true, SIGTERM, error->text);
}

void agent_interrupt(struct agent *agent, int number, bool everywhere)
{
    struct error cause;
    error_format(&cause, "psrun on %s got signal %d (%s)", agent->place->host, number,
                 strsignal(number));
    int passed = number == SIGINT ? SIGINT : SIGTERM;
    report_fault(agent, EXIT_SIGNAL_BASE + number, true, everywhere ? 0 : passed, cause.text);
    agent->over |= !agent->connected;
}

void agent_signal(struct agent *agent, int number, bool shards)
{
    for (size_t i = 0; i < agent->worker_count; i++)
        child_signal(&agent->workers[i].child, number);
    for (size_t i = 0; i < agent->shard_count && shards; i++)
        child_signal(&agent->shards[i].child, number);
}

/* ---- Notes */

/* A secret of our own making lives in memory, so that no end of psrun leaves a file behind. */
static int keep_secret(struct agent *agent, const char *text, struct error *error)
{
    char pid[32] = "";
    if (agent->settings->secret_file) {
        if (!realpath(agent->settings->secret_file, agent->secret_file))
            snprintf(agent->secret_file, PATH_MAX, "%s", agent->settings->secret_file);
    } else {
        int fd = memfd_create("psd-secret", MFD_CLOEXEC);
        if (fd < 0 || write(fd, text, strlen(text)) < 0 ||
            readlink("/proc/self", pid, sizeof pid - 1) < 0)
            return error_set(error, "cannot keep a secret under /proc (%s); give --secret-file",
                             strerror(errno));
        snprintf(agent->secret_file, PATH_MAX, "/proc/%s/fd/%d", pid, fd);
    }
    return secret_read(&agent->secret, agent->secret_file, error);
}

static bool on_plan(void *owner, json_t *note)
{
    struct agent *agent = owner;
    const char *secret;
    json_t *numbers;
    int count, loopback;
    if (agent->shards || json_unpack(note, "{ss so si sb}", "secret", &secret, "shards", &numbers,
                                     "count", &count, "loopback", &loopback) < 0)
        return false;
    agent->shards = calloc(json_array_size(numbers) + 1, sizeof *agent->shards);
    if (!agent->shards || agent->stopping)
        return agent->shards;
    agent->preparing = true;
    agent->began_ms = now_ms(agent);
    struct error error;
    int status = keep_secret(agent, secret, &error) < 0 ? EXIT_FAILURE : 0;
    for (size_t i = 0; i < json_array_size(numbers) && status == 0; i++) {
        agent->shards[agent->shard_count++] = (struct shard_process){
            .settings = agent->settings,
            .index = (int)json_integer_value(json_array_get(numbers, i)),
            .count = count,
            .local_index = (int)i,
            .host = loopback ? "127.0.0.1" : agent->place->address,
            .secret_file = agent->secret_file,
        };
        status = shard_process_start(&agent->shards[i], &agent->net->loop, &error);
    }
    if (status)
        fail(agent, status, &error);
    return true;
}

static void report_exit(struct agent *agent, int rank, int status, const char *how)
{
    note_send(agent->channel, "exited", "{si si so}", "worker", rank, "status", status, "how",
              note_text(how));
}

/* Rank 0 speaks for the job: it has the input, and its output is left as it is. */
static void start_worker(struct agent *agent, const struct seat *seat)
{
    struct worker_process *worker = &agent->workers[agent->worker_count++];
    char tag[32] = "";
    struct error error;
    worker->rank = seat->job.index;
    if (worker->rank > 0)
        snprintf(tag, sizeof tag, "[rank %d] ", worker->rank);
    struct child_plan plan = {
        .argv = agent->settings->program,
        .tag = seat->job.count > 1 ? tag : NULL,
        .has_input = worker->rank == 0,
        .prepare = seat_take,
        .context = seat,
    };
    int status =
        agent->stopping ? 0 : child_start(&worker->child, &agent->net->loop, &plan, &error);
    if (status)
        fail(agent, status, &error);
    if (!worker->child.pid)
        report_exit(agent, worker->rank, 0, "never ran");
}

static bool on_start(void *owner, json_t *note)
{
    struct agent *agent = owner;
    struct seat seat = {.secret_file = agent->secret_file};
    json_t *seats;
    if (agent->workers ||
        json_unpack(note, "{ss so}", "servers", &seat.servers, "seats", &seats) < 0)
        return false;
    if (agent->place->task == 0)
        log_info(&agent->settings->log,
                 "on %s, watch it with: psctl status --secret-file %s --ps %s", agent->place->host,
                 agent->secret_file, seat.servers);
    agent->workers = calloc(json_array_size(seats) + 1, sizeof *agent->workers);
    for (size_t i = 0; agent->workers && i < json_array_size(seats); i++) {
        if (json_unpack(json_array_get(seats, i), "[iiiiiiii]", &seat.job.index, &seat.job.count,
                        &seat.host.index, &seat.host.count, &seat.cpus.index, &seat.cpus.count,
                        &seat.gpus.index, &seat.gpus.count) < 0)
            return false;
        start_worker(agent, &seat);
    }
    return agent->workers;
}

/* A worker may save or evaluate for long after the job, but a frozen one would never end. */
static bool on_idle(void *owner, json_t *note UNUSED)
{
    struct agent *agent = owner;
    for (size_t i = 0; i < agent->worker_count; i++) {
        struct worker_process *worker = &agent->workers[i];
        if (!child_is_frozen(&worker->child))
            continue;
        log_warning(&agent->settings->log,
                    "rank %d is frozen and the job has ended without it, so it is killed",
                    worker->rank);
        child_signal(&worker->child, SIGKILL);
    }
    return true;
}

static bool on_save(void *owner, json_t *note)
{
    struct agent *agent = owner;
    const char *servers;
    struct error error;
    if (agent->saver.pid || json_unpack(note, "{ss}", "servers", &servers) < 0)
        return false;
    if (shards_order_checkpoint(&agent->saver, servers, agent->secret_file, &error) != 0) {
        log_warning(&agent->settings->log, "%s; the last checkpoint may not be whole", error.text);
        note_send(agent->channel, "saved", "{}");
    }
    agent->saver.kill_at_ms = now_ms(agent) + SHARD_GRACE_MS;
    return true;
}

static bool on_stop(void *owner, json_t *note)
{
    stop_workers(owner, (int)json_integer_value(json_object_get(note, "signal")));
    return true;
}

static bool on_end(void *owner, json_t *note UNUSED)
{
    struct agent *agent = owner;
    agent->stopping = agent->ending = true;
    return true;
}

static void hang_up(struct agent *agent, int status)
{
    if (agent->channel)
        channel_close(agent->channel);
    agent->channel = NULL;
    agent->status = status;
    agent->over = true;
}

static bool on_verdict(void *owner, json_t *note)
{
    int status;
    if (json_unpack(note, "{si}", "status", &status) < 0)
        return false;
    hang_up(owner, status);
    return true;
}

static bool on_refusal(void *owner, json_t *note)
{
    struct agent *agent = owner;
    const char *text;
    if (json_unpack(note, "{ss}", "text", &text) < 0)
        return false;
    log_error(&agent->settings->log, "%s", text);
    hang_up(agent, EXIT_FAILURE);
    return true;
}

/* ---- The connection */

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    static const struct note_handler handlers[] = {
        {"plan", on_plan},       {"start", on_start},     {"idle", on_idle},
        {"save", on_save},       {"stop", on_stop},       {"end", on_end},
        {"verdict", on_verdict}, {"refusal", on_refusal}, {0},
    };
    return note_receive(handlers, owner, frame, error);
}

static void greet(void *owner)
{
    struct agent *agent = owner;
    const struct place *place = agent->place;
    agent->connected = true;
    note_send(agent->channel, "hello", "{ss si si so ss so si si}", "version", PSD_VERSION, "task",
              place->task, "tasks", place->tasks, "host", note_text(place->host), "address",
              place->address, "door", note_text(place->doors[agent->door].host), "cpus",
              seat_cpu_mark(), "gpus", seat_gpu_mark(place));
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct agent *agent = owner;
    agent->channel = NULL;
    if (agent->connected) {
        log_error(&agent->settings->log, "task %d has lost task 0 (%s); stopping",
                  agent->place->task, reason);
        report_fault(agent, EXIT_FAILURE, true, SIGTERM, reason);
        return;
    }
    if (loss == LOSS_REJECTED || (agent->door == 0 && agent->obstacle_kind != LOSS_REJECTED)) {
        error_format(&agent->obstacle, "%s (%s)", agent->place->doors[agent->door].text,
                     loss == LOSS_REJECTED ? "another job, or another --secret-file" : reason);
        agent->obstacle_kind = loss;
    }
    agent->door = (agent->door + 1) % agent->place->door_count;
    agent->dial_ms = now_ms(agent) + (agent->door == 0 ? REDIAL_MS : 0);
}

static void seek_chief(struct agent *agent)
{
    static const struct channel_handler handler = {
        .opened = greet, .receive = receive, .lost = lose};
    const struct log *log = &agent->settings->log;
    if (!agent->began_ms)
        agent->began_ms = agent->reminded_ms = now_ms(agent);
    bool late = now_ms(agent) - agent->began_ms >= settings_start_ms(agent->settings);
    if (agent->channel && (late || now_ms(agent) >= agent->dial_ms + ANSWER_MS)) {
        channel_close(agent->channel);
        lose(agent, LOSS_BROKEN, "no answer");
    }
    if (late) {
        log_error(log, "task %d on %s cannot reach task 0 at %s; the hosts need TCP between them",
                  agent->place->task, agent->place->host, agent->obstacle.text);
        hang_up(agent, EXIT_FAILURE);
        return;
    }
    if (*agent->obstacle.text && now_ms(agent) - agent->reminded_ms >= REMINDER_MS) {
        agent->reminded_ms = now_ms(agent);
        log_info(log, "task %d waits for task 0 at %s", agent->place->task, agent->obstacle.text);
    }
    if (agent->channel || now_ms(agent) < agent->dial_ms)
        return;
    agent->dial_ms = now_ms(agent);
    agent->channel = net_dial(agent->net, &agent->place->doors[agent->door], -1);
    if (agent->channel)
        channel_start(agent->channel, SIDE_CLIENT, &agent->place->key, &handler, agent);
}

/* ---- Children */

/* Returns the status of a child that has just ended, or -1. */
static int watch_child(struct agent *agent, struct child *child, const char *kind, int number,
                       struct error *how)
{
    if (child->pid && child->kill_at_ms && now_ms(agent) >= child->kill_at_ms) {
        log_warning(&agent->settings->log, "%s %d does not stop, so it is killed", kind, number);
        child_signal(child, SIGKILL);
        child->kill_at_ms = UINT64_MAX;
    }
    return child_reap(child, how);
}

static void shard_ended(struct agent *agent, struct shard_process *shard, int status,
                        const char *how)
{
    struct error cause;
    error_format(&cause, "shard %d on %s %s", shard->index, agent->place->host, how);
    if (agent->stopping) {
        if (status)
            report_fault(agent, status, false, 0, cause.text);
    } else if (!shard->answered || shard->restarts == MAX_RESTARTS) {
        error_prepend(&cause, shard->answered ? "a shard keeps failing" : "a shard cannot start");
        report_fault(agent, status ? status : EXIT_FAILURE, true, SIGTERM, cause.text);
    } else {
        shard->restart_at_ms = now_ms(agent) + RESTART_DELAY_MS;
        if (status == 0)
            return;
        log_warning(&agent->settings->log, "%s; it will be started again", cause.text);
        report_fault(agent, status, false, 0, cause.text);
    }
}

/* A job whose last checkpoint is missing has not succeeded, and only the shard knows. */
static void end_shard(struct agent *agent, struct shard_process *shard)
{
    if (!shard->child.pid || shard->child.signalled)
        return;
    if (agent->settings->checkpoint_dir && !shard->last_asked_ms) {
        shard->last_asked_ms = now_ms(agent);
        shard_process_ask(shard, agent->net, &agent->secret);
    }
    if (shard->probe.channel && now_ms(agent) - shard->last_asked_ms < ANSWER_MS)
        return;
    if (*shard->checkpoint_failure.text) {
        error_prepend(&shard->checkpoint_failure, "the last checkpoint of shard %d failed",
                      shard->index);
        report_fault(agent, EXIT_FAILURE, false, 0, shard->checkpoint_failure.text);
    }
    ask_to_stop(agent, &shard->child, shards_stop_signal(), SHARD_GRACE_MS);
}

static void watch_shard(struct agent *agent, struct shard_process *shard)
{
    struct error error;
    int status = watch_child(agent, &shard->child, "shard", shard->index, &error);
    if (status >= 0)
        shard_ended(agent, shard, status, error.text);
    if (agent->ending)
        end_shard(agent, shard);
    if (agent->stopping || !shard->restart_at_ms || now_ms(agent) < shard->restart_at_ms)
        return;
    shard->restart_at_ms = 0;
    shard->restarts++;
    status = shard_process_start(shard, &agent->net->loop, &error);
    if (status)
        fail(agent, status, &error);
}

static void await_shards(struct agent *agent)
{
    json_t *ports = json_array();
    for (size_t i = 0; i < agent->shard_count && agent->preparing; i++) {
        struct shard_process *shard = &agent->shards[i];
        struct error error;
        if (shard->answered) {
            json_array_append_new(ports, json_integer(shard->port));
        } else if (now_ms(agent) - agent->began_ms < settings_start_ms(agent->settings)) {
            shard_process_ask(shard, agent->net, &agent->secret);
        } else {
            error_format(&error,
                         "shard %d does not answer (%s); if it is only slow, raise --timeout",
                         shard->index, shard->probe.failure.text);
            fail(agent, EXIT_FAILURE, &error);
        }
    }
    if (agent->preparing && json_array_size(ports) == agent->shard_count) {
        agent->preparing = false;
        note_send(agent->channel, "ready", "{sO}", "ports", ports);
    }
    json_decref(ports);
}

void agent_tick(struct agent *agent)
{
    if (agent->over)
        return;
    if (!agent->connected) {
        seek_chief(agent);
        return;
    }
    bool running = false;
    for (size_t i = 0; i < agent->worker_count; i++) {
        struct worker_process *worker = &agent->workers[i];
        struct error how;
        int status = watch_child(agent, &worker->child, "rank", worker->rank, &how);
        if (status >= 0)
            report_exit(agent, worker->rank, status, how.text);
        running |= worker->child.pid != 0;
    }
    if (watch_child(agent, &agent->saver, "psctl in task", 0, &(struct error){0}) >= 0)
        note_send(agent->channel, "saved", "{}");
    agent->ending |= !agent->channel && !running;
    for (size_t i = 0; i < agent->shard_count; i++) {
        watch_shard(agent, &agent->shards[i]);
        running |= agent->shards[i].child.pid != 0;
    }
    if (agent->preparing)
        await_shards(agent);
    if (agent->ending && !running && !agent->done) {
        agent->done = true;
        note_send(agent->channel, "done", "{}");
    }
    agent->over = agent->done && !agent->channel;
    if (agent->channel && now_ms(agent) - agent->second_ms >= 1000) {
        agent->second_ms = now_ms(agent);
        channel_send(agent->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
}
