/* The shell of a shard. Its lanes run in turns, between the shard's own events. */
#include <stdio.h>

#include "psd/job/job.h"
#include "psd/job/parts.h"
#include "tests/sim/loops.h"
#include "tests/sim/tables.h"

static void on_lane(struct shard_host *host UNUSED, uint32_t lane UNUSED, void (*call)(void *),
                    void *argument)
{
    call(argument);
}

const struct job_parts *server_job(const struct server *server)
{
    static const struct job_parts unknown;
    if (!server)
        return NULL;
    const struct job *job = shard_find(server->shard, focus->name);
    return job ? job_parts(job) : &unknown;
}

uint64_t focus_step(void)
{
    const struct job_parts *first = server_job(world.servers[0]);
    return first && first->roster.queue ? first->roster.queue->next_step : 0;
}

static bool has_attached(const struct roster *roster, const struct process *process)
{
    for (uint32_t i = 0; i < roster->count; i++) {
        if (wire_peer(roster->workers[i]->session->channel) == process)
            return true;
    }
    return false;
}

/* Whoever has a lane reads the values and pushes in a worker's name, and its loss evicts that. */
static struct channel *move(struct shard_host *host, uint32_t lane UNUSED, struct channel *channel)
{
    const struct server *server = CONTAINER_OF(host, struct server, host);
    focus = wire_peer(channel)->job;
    require(world.garbled || has_attached(&server_job(server)->roster, wire_peer(channel)),
            "%s gives %s the data connection of another worker", server->process.name,
            wire_peer(channel)->name);
    return wire_move(channel);
}

static void wake(struct shard_host *host)
{
    timer_arm(&CONTAINER_OF(host, struct server, host)->poll, below(world.latency_us));
}

static void leave(struct shard_host *host, int status)
{
    struct server *server = CONTAINER_OF(host, struct server, host);
    trace("%s exits with %d", server->process.name, status);
    bool explained = false;
    EACH_JOB() {
        explained |= focus->harmed ||
                     (status == 0 ? focus->ended || server_job(server)->generation.ended[0].job
                                  : focus->left_early);
        focus->harmed |= status != 0 && focus->left_early;
        focus->tip = world.checkpoints ? focus->tip : NULL; /* nothing remembers the job */
    }
    require(explained, "%s exits for no reason, with %d", server->process.name, status);
    timer_arm(&server->exit, 0);
}

static uint64_t now_ns(void)
{
    return world.now_us * 1000;
}

static void on_exit_timer(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, exit);
    disk_finish(server);
    server_kill(server, false, between(MS, 1000 * MS));
}

static void on_poll(struct timer *timer)
{
    shard_poll(CONTAINER_OF(timer, struct server, poll)->shard);
    wire_settle(timer->owner);
}

static void on_tick(struct timer *timer)
{
    struct shard *shard = CONTAINER_OF(timer, struct server, tick)->shard;
    shard_tick(shard, world.now_us / MS);
    timer_arm(timer, shard_tick_ms(shard) * MS);
    wire_settle(timer->owner);
}

static uint32_t any_worker(const struct roster *roster)
{
    for (uint32_t i = roster->count; i-- > 0;) {
        if (!roster->workers[i]->observer)
            return roster->workers[i]->id;
    }
    return 0;
}

/* Whatever a job leaks is missing for all the others. */
static void check_budget(const struct server *server)
{
    const struct budget *budget = job_parts(shard_find(server->shard, DEFAULT_JOB))->env.budget;
    uint64_t bytes = 0;
    uint32_t seats = 0, workers = 0, links = 0, ends = 0;
    bool copies = false, uploads = false; /* beside those that are kept */
    EACH_JOB() {
        const struct job_parts *job = server_job(server);
        bytes += job->generation.memory_bytes;
        bytes += job->uploads.kept ? tensors_bytes(job->uploads.kept->tensors) : 0;
        uploads |= spec_is_held(&focus->spec) &&
                   (job->uploads.arrivals || job->fetches.first || job->files.saves);
        workers += job->roster.trainers;
        copies |= job->snapshots.filling || job->fetches.first || job->files.saves;
        EACH_SESSION(session, &job->sessions)
            seats += session->has_seat;
        links += job->roster.count * job->lanes.count; /* until a lane's loss is heard */
    }
    uint32_t strange = 0; /* ends, which may have a seat in a job of another name */
    for (const struct end *end = server->process.ends; end; end = end->next) {
        ends++;
        strange += strncmp(end->channel.peer, "stranger", 8) == 0;
    }
    require((uploads ? budget->job_bytes >= bytes : budget->job_bytes == bytes) &&
                bytes <= budget->max_bytes && (copies || budget->copy_bytes == 0),
            "%s miscounts its memory", server->process.name);
    require(budget->seats - seats <= strange && budget->workers == workers &&
                budget->connections <= ends + links,
            "%s miscounts its connections", server->process.name);
}

static void on_settled(struct process *process)
{
    struct server *server = CONTAINER_OF(process, struct server, process);
    EACH_JOB() {
        focus->ended |= server_job(server)->generation.ended[0].job != 0;
        model_watch(server);
        tenancy_of(server)->worker = any_worker(&server_job(server)->roster);
        tenancy_of(server)->used =
            tenancy_of(server)->epoch && (tenancy_of(server)->used || tenancy_of(server)->worker);
    }
    if (one_in(16))
        check_budget(server);
}

static uint64_t choose_memory(struct shard_config config)
{
    double most = 0, bytes = 0;
    struct error error;
    config.max_bytes = one_of(16, 1024, 1024) * MIB; /* the first has no room for a copy */
    if (world.cramped) /* and neither has this, nor for a new row, beyond so many workers */
        return 17 * MIB + below(focus->crew) * config.lane_count * 3 * MIB / 2;
    config.max_bytes = world.tables ? GIB : config.max_bytes;
    EACH_JOB() {
        generation_measure(&config, &focus->spec,
                           (struct part){.index = config.index, .count = config.count}, &bytes,
                           &error);
        bytes += spec_is_held(&focus->spec)
                     ? 1.5 * (double)state_offset((uint32_t)focus->spec.n_variables)
                     : 0;
        most = bytes > most ? bytes : most;
    }
    return world.tight ? (uint64_t)most + 1 : config.max_bytes;
}

struct server *server_create(uint32_t index, struct shard_config *config)
{
    struct server *server = world.servers[index] = sim_alloc(sizeof *server);
    struct process *process = &server->process;
    process_init(process, "shard", index);
    server->index = index;
    server->host = (struct shard_host){on_lane, move, NULL, wake, leave};
    server->tick = (struct timer){.fire = on_tick, .owner = process};
    server->poll = (struct timer){.fire = on_poll, .owner = process};
    server->exit = (struct timer){.fire = on_exit_timer, .owner = process};
    snprintf(server->local_address, sizeof server->local_address, "@shard%u", index);
    *config = (struct shard_config){
        .index = index,
        .count = world.shard_count,
        .lane_count = one_of(1, 1, 1, 2, 2, 3),
        .timeout_ms = world.timeout_ms,
        .max_connections = 4096,
        .step_timeout_ms = sim_step_timeout_ms(),
        .exit_when_done = world.exit_when_done,
        .checkpoint_steps = world.checkpoint_steps,
        .checkpoints_early = !world.named_folder,
        .checkpoint_ms = world.checkpoint_ms,
        .chained_bytes = world.seed % 4 ? 0 : MIB,
        .instance = below(UINT64_MAX),
        .local_address = server->local_address,
        .now_ns = now_ns,
        .log = &process->log,
        .host = &server->host,
        .disk = world.checkpoints ? &server->disk : NULL,
    };
    config->cold = world.spills ? spills_open() : NULL;
    return server;
}

void server_run(struct server *server, const struct shard_config *config)
{
    server->shard = shard_create(config, world.now_us / MS);
    if (!server->shard)
        sim_fail("out of memory");
    timer_arm(&server->tick, shard_tick_ms(server->shard) * MS);
}

void server_start(uint32_t index)
{
    struct shard_config config;
    struct server *server = server_create(index, &config);
    server->process.settled = on_settled;
    config.max_bytes = choose_memory(config);
    trace("%s starts with %u lanes", server->process.name, config.lane_count);
    server_run(server, &config);
    disk_open(server);
}

void server_kill(struct server *server, bool silently, uint64_t down_us)
{
    wire_sever(&server->process, silently);
    disk_crash(server);
    shard_destroy(server->shard);
    disk_close(server);
    wire_free(&server->process);
    world.servers[server->index] = NULL;
    timer_arm(&world.revivals[server->index], down_us);
}

void server_terminate(struct server *server)
{
    shard_terminate(server->shard);
    wire_settle(&server->process);
}
