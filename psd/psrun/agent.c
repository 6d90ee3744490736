#include "psd/psrun/agent.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/psrun/awake.h"
#include "psd/psrun/seat.h"

#define WORKER_GRACE_MS 15000
#define SHARD_GRACE_MS 600000 /* it may be writing a checkpoint */
#define MAX_RESTARTS 3

/* If `psctl stop` or the scheduler has ended a shard, the chief says so within this. */
#define RESTART_DELAY_MS 1000

/* NULL unless the chief can be told something. */
static struct channel *to_chief(const struct agent *agent)
{
    return uplink_channel(&agent->uplink);
}

/* ---- Stopping */

/* With a `number` of 0, the child has its signal from the scheduler. */
static void ask_to_stop(struct child *child, int number, uint64_t grace_ms)
{
    if (!child->signalled && number) {
        child_signal(child, number);
        child_signal(child, SIGCONT);
    }
    child->signalled = true;
    if (!child->kill_at_ms)
        child->kill_at_ms = awake_ms() + grace_ms;
}

static void stop_workers(struct agent *agent, int number)
{
    agent->stopping = true;
    agent->preparing = false;
    for (size_t i = 0; i < agent->worker_count; i++)
        ask_to_stop(&agent->workers[i].child, number, WORKER_GRACE_MS);
}

static void report_fault(struct agent *agent, int status, bool fatal, int number, const char *text)
{
    agent->status = agent->status ? agent->status : status; /* in case there is no verdict */
    uplink_tell(&agent->uplink, note_make("fault", "{si sb si so}", "status", status, "fatal",
                                          fatal, "signal", number, "text", note_text(text)));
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
    uplink_tell(&agent->uplink, note_make("interrupt", "{}"));
    report_fault(agent, EXIT_SIGNAL_BASE + number, true, everywhere ? 0 : passed, cause.text);
    agent->over |= !agent->uplink.connected;
}

void agent_signal(struct agent *agent, int number, bool shards)
{
    for (size_t i = 0; i < agent->worker_count; i++)
        child_signal(&agent->workers[i].child, number);
    for (size_t i = 0; i < agent->shard_count && shards; i++)
        child_signal(&agent->shards[i].child, number);
}

/* ---- Notes */

static bool on_plan(void *owner, json_t *note)
{
    struct agent *agent = owner;
    json_t *numbers;
    int agreed, count, loopback, copies;
    if (agent->shards ||
        json_unpack(note, "{sb so si sb si}", "agreed", &agreed, "shards", &numbers, "count",
                    &count, "loopback", &loopback, "copies", &copies) < 0)
        return false;
    agent->shards = calloc(json_array_size(numbers) + 1, sizeof *agent->shards);
    if (!agent->shards || agent->stopping)
        return agent->shards;
    agent->preparing = true;
    agent->planned_ms = awake_ms();
    struct error error;
    int status = trust_settle(&agent->place->trust, agreed, &error) < 0 ? EXIT_FAILURE : 0;
    for (size_t i = 0; i < json_array_size(numbers) && status == 0; i++) {
        agent->shards[agent->shard_count++] = (struct shard_process){
            .settings = agent->settings,
            .index = (int)json_integer_value(json_array_get(numbers, i)),
            .count = count,
            .local_index = (int)i,
            .copies = copies,
            .host = loopback ? "127.0.0.1" : agent->place->address,
            .trust = &agent->place->trust,
        };
        status = shard_process_start(&agent->shards[i], &agent->net->loop, &error);
    }
    if (status)
        fail(agent, status, &error);
    if (agent->shard_count > 0 && agent->place->task > 0)
        agent->door_port = place_reserve_port("");
    return true;
}

static void report_exit(struct agent *agent, int rank, int status, const char *how)
{
    uplink_tell(&agent->uplink, note_make("exited", "{si si so}", "worker", rank, "status", status,
                                          "how", note_text(how)));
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
        .tag = seat->job.count > 1 || agent->place->tasks > 1 ? tag : NULL,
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
    struct seat seat = {.job_name = agent->settings->job, .secret_file = agent->place->trust.file};
    json_t *seats;
    if (agent->workers ||
        json_unpack(note, "{ss so}", "servers", &seat.servers, "seats", &seats) < 0)
        return false;
    if (agent->place->task == 0)
        log_info(&agent->settings->log, "on %s, watch it with: psctl status%s", agent->place->host,
                 shards_psctl_flags(&agent->place->trust, seat.servers, seat.job_name));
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

static bool on_heir(void *owner, json_t *note)
{
    struct uplink *uplink = &((struct agent *)owner)->uplink;
    const char *door;
    return json_unpack(note, "{si ss}", "task", &uplink->heir, "door", &door) == 0 &&
           (uplink->heir < 0 || address_parse(&uplink->heir_door, door, &(struct error){0}) == 0);
}

static bool on_will(void *owner, json_t *note)
{
    struct agent *agent = owner;
    json_decref(agent->will);
    agent->will = json_incref(json_object_get(note, "will"));
    return agent->will;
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

static bool on_dismiss(void *owner, json_t *note)
{
    struct agent *agent = owner;
    const char *reason;
    int rank;
    if (json_unpack(note, "{si ss}", "worker", &rank, "reason", &reason) < 0)
        return false;
    for (size_t i = 0; i < agent->worker_count; i++) {
        struct child *child = &agent->workers[i].child;
        if (agent->workers[i].rank != rank || !child->pid || child->signalled)
            continue;
        log_warning(&agent->settings->log, "ending rank %d, since %s", rank, reason);
        ask_to_stop(child, SIGTERM, min_u64(agent->settings->timeout_ms, WORKER_GRACE_MS));
    }
    return true;
}

static bool on_retire(void *owner, json_t *note UNUSED)
{
    ((struct agent *)owner)->retired = true;
    return true;
}

static bool on_save(void *owner, json_t *note)
{
    struct agent *agent = owner;
    const char *servers, *job;
    struct error error;
    if (agent->saver.pid || json_unpack(note, "{ss ss}", "servers", &servers, "job", &job) < 0)
        return false;
    if (shards_order_checkpoint(&agent->saver, servers, job, agent->place->trust.file, &error) !=
        0) {
        log_warning(&agent->settings->log, "%s; the last checkpoint may not be whole", error.text);
        note_send(to_chief(agent), "saved", "{}");
    }
    agent->saver.kill_at_ms = awake_ms() + SHARD_GRACE_MS;
    return true;
}

static bool on_stop(void *owner, json_t *note)
{
    stop_workers(owner, (int)json_integer_value(json_object_get(note, "signal")));
    return true;
}

static bool on_end(void *owner, json_t *note)
{
    struct agent *agent = owner;
    agent->excused = json_is_true(json_object_get(note, "excused"));
    agent->stopping = agent->ending = true;
    agent->uplink.heir = -1; /* there is nothing left to lead */
    return true;
}

static void hang_up(struct agent *agent, int status)
{
    uplink_close(&agent->uplink);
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

static void on_loss(void *owner, const char *reason)
{
    struct agent *agent = owner;
    report_fault(agent, EXIT_FAILURE, true, SIGTERM, reason);
    agent->over |= !agent->uplink.connected;
}

void agent_init(struct agent *agent, struct net *net, const struct settings *settings,
                struct place *place)
{
    static const struct note_handler handlers[] = {
        {"plan", on_plan},
        {"start", on_start},
        {"idle", on_idle},
        {"save", on_save},
        {"stop", on_stop},
        {"end", on_end},
        {"verdict", on_verdict},
        {"refusal", on_refusal},
        {"dismiss", on_dismiss},
        {"retire", on_retire},
        {"heir", on_heir},
        {"will", on_will},
        {0},
    };
    *agent = (struct agent){.net = net, .settings = settings, .place = place};
    agent->uplink = (struct uplink){net,     settings,       place,      handlers,
                                    on_loss, .owner = agent, .heir = -1, .seeking = true};
}

/* ---- Children */

/* Returns the status of a child that has just ended, or -1. */
static int watch_child(struct agent *agent, struct child *child, const char *kind, int number,
                       struct error *how)
{
    if (child->pid && child->kill_at_ms && awake_ms() >= child->kill_at_ms) {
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
    if (agent->stopping || agent->retired) {
        if (status && !(status == EXIT_FAILURE && agent->excused))
            report_fault(agent, status, false, 0, cause.text);
    } else if (!shard->answered) {
        error_prepend(&cause, "a shard cannot start");
        report_fault(agent, status ? status : EXIT_FAILURE, true, SIGTERM, cause.text);
    } else if (shard->restarts == MAX_RESTARTS) {
        error_prepend(&cause, "a shard keeps failing");
        uplink_tell(&agent->uplink,
                    note_make("abandon", "{si si so}", "shard", shard->index, "status",
                              status ? status : EXIT_FAILURE, "text", note_text(cause.text)));
    } else {
        shard->restart_at_ms = awake_ms() + RESTART_DELAY_MS;
        if (status == 0)
            return;
        log_warning(&agent->settings->log, "%s; it will be started again", cause.text);
        report_fault(agent, status, false, 0, cause.text);
    }
}

static void watch_shard(struct agent *agent, struct shard_process *shard)
{
    struct error error;
    int status = watch_child(agent, &shard->child, "shard", shard->index, &error);
    if (status >= 0)
        shard_ended(agent, shard, status, error.text);
    if (agent->ending)
        ask_to_stop(&shard->child, shards_stop_signal(), SHARD_GRACE_MS);
    if (agent->stopping || agent->retired || !shard->restart_at_ms ||
        awake_ms() < shard->restart_at_ms)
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
        } else if (awake_ms() - agent->planned_ms < settings_start_ms(agent->settings)) {
            shard_process_ask(shard, agent->net);
        } else {
            error_format(&error,
                         "shard %d does not answer (%s); if it is only slow, raise --timeout",
                         shard->index, shard->probe.failure.text);
            fail(agent, EXIT_FAILURE, &error);
        }
    }
    if (agent->preparing && json_array_size(ports) == agent->shard_count) {
        agent->preparing = false;
        note_send(to_chief(agent), "ready", "{sO si}", "ports", ports, "door", agent->door_port);
    }
    json_decref(ports);
}

void agent_tick(struct agent *agent)
{
    if (!agent->over)
        uplink_tick(&agent->uplink);
    if (agent->over || !agent->uplink.connected)
        return;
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
        note_send(to_chief(agent), "saved", "{}");
    bool alone = !to_chief(agent) && !agent->uplink.seeking;
    agent->ending |= alone && !running;
    for (size_t i = 0; i < agent->shard_count; i++) {
        watch_shard(agent, &agent->shards[i]);
        running |= agent->shards[i].child.pid != 0;
    }
    if (agent->preparing)
        await_shards(agent);
    if (agent->ending && !running && !agent->done) {
        agent->done = true;
        note_send(to_chief(agent), "done", "{}");
    }
    agent->over = agent->done && alone;
}
