#include "psd/server.h"

#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "proto/base/cores.h"
#include "proto/net/rdma.h"

/* Kept free of connections, so that a checkpoint can always be written. */
#define SPARE_DESCRIPTORS 32
#define DESCRIPTORS_PER_LOOP 5
#define MAX_CONNECTIONS 65536

/* A lane that takes longer over one call is taken for hung, and the shard falls silent. */
#define LONGEST_CALL_NS ((uint64_t)600 * 1000000000)

struct lane_thread {
    struct net net;
    pthread_t thread;
    uv_async_t wake;
    sem_t done;
    void (*_Atomic call)(void *);
    void *argument;
    _Atomic bool stopping;
};

/* ---- Lanes */

/* This also runs between a busy lane's reads, so that a call need not wait for a whole step. */
static void answer_call(struct net *net)
{
    struct lane_thread *lane = CONTAINER_OF(net, struct lane_thread, net);
    void (*call)(void *) = lane->call;
    if (!call)
        return;
    lane->call = NULL;
    call(lane->argument);
    sem_post(&lane->done);
}

static void on_call(uv_async_t *async)
{
    struct lane_thread *lane = CONTAINER_OF(async, struct lane_thread, wake);
    if (lane->stopping)
        net_stop(&lane->net);
    net_leave(&lane->net);
}

static void *run_lane(void *argument)
{
    struct lane_thread *lane = argument;
    uv_run(&lane->net.loop, UV_RUN_DEFAULT);
    return NULL;
}

static int start_lane(struct lane_thread *lane, struct error *error)
{
    if (net_init(&lane->net, error) < 0)
        return -1;
    sem_init(&lane->done, 0, 0);
    lane->net.settled = answer_call;
    uv_async_init(&lane->net.loop, &lane->wake, on_call);
    if (net_thread_start(&lane->thread, "psd-lane", run_lane, lane, error) == 0)
        return 0;
    net_stop(&lane->net);
    net_free(&lane->net);
    return -1;
}

static void stop_lane(struct lane_thread *lane)
{
    lane->stopping = true;
    uv_async_send(&lane->wake);
    pthread_join(lane->thread, NULL);
    net_free(&lane->net);
    sem_destroy(&lane->done);
}

/* ---- The shard's host */

static struct server *server_of(struct shard_host *host)
{
    return CONTAINER_OF(host, struct server, host);
}

static void expect_heartbeats(struct server *server)
{
    server->pulse_ns = monotonic_ns() + (uint64_t)shard_tick_ms(server->shard) * 1500000;
}

/* A pass over a large model takes a lane seconds. The shard's clients must not take it for dead. */
static void host_on_lane(struct shard_host *host, uint32_t index, void (*call)(void *),
                         void *argument)
{
    struct server *server = server_of(host);
    struct lane_thread *lane = &server->lanes[index];
    uint64_t hung_ns = monotonic_ns() + LONGEST_CALL_NS;
    lane->argument = argument;
    lane->call = call;
    uv_async_send(&lane->wake);
    for (;;) {
        struct timespec due = {(time_t)(server->pulse_ns / 1000000000),
                               (long)(server->pulse_ns % 1000000000)};
        if (sem_clockwait(&lane->done, CLOCK_MONOTONIC, &due) == 0)
            return;
        if (errno == EINTR)
            continue;
        expect_heartbeats(server);
        pthread_mutex_lock(&server->moving);
        if (server->pulse_ns < hung_ns) {
            shard_pulse(server->shard);
            net_flush(&server->net);
        }
        pthread_mutex_unlock(&server->moving);
    }
}

static struct channel *host_move(struct shard_host *host, uint32_t lane, struct channel *channel)
{
    struct server *server = server_of(host);
    pthread_mutex_lock(&server->moving);
    struct channel *moved = net_move(&server->lanes[lane].net, channel);
    pthread_mutex_unlock(&server->moving);
    return moved;
}

static struct channel *host_dial(struct shard_host *host, const struct address *address)
{
    return net_dial(&server_of(host)->net, address, -1);
}

static void host_wake(struct shard_host *host)
{
    uv_async_send(&server_of(host)->wake);
}

static uint64_t thread_cpu_ns(void)
{
    struct timespec used = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * 1000000000 + (uint64_t)used.tv_nsec;
}

static void host_exit(struct shard_host *host, int status)
{
    server_of(host)->status = status;
    uv_stop(&server_of(host)->net.loop);
}

/* ---- The control loop */

static void on_wake(uv_async_t *async)
{
    struct server *server = CONTAINER_OF(async, struct server, wake);
    shard_poll(server->shard);
    net_leave(&server->net);
}

static void on_stop(uv_async_t *async)
{
    uv_stop(async->loop);
}

static void read_secret(uv_work_t *work)
{
    secret_refresh(&CONTAINER_OF(work, struct server, secret_reading)->fresh_secret);
}

static void take_secret(uv_work_t *work, int status UNUSED)
{
    struct server *server = CONTAINER_OF(work, struct server, secret_reading);
    *server->secret = server->fresh_secret;
    server->reads_secret = false;
}

static void on_tick(uv_timer_t *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, tick);
    if (server->secret && server->secret->doubted && !server->reads_secret) {
        server->reads_secret = true;
        server->fresh_secret = *server->secret;
        uv_queue_work(timer->loop, &server->secret_reading, read_secret, take_secret);
    }
    shard_tick(server->shard, uv_now(timer->loop));
    expect_heartbeats(server);
    net_leave(&server->net);
}

static void accept_channel(struct listener *listener, struct channel *channel)
{
    rdma_allow(channel);
    shard_accept(CONTAINER_OF(listener->net, struct server, net)->shard, channel);
}

static void limit_connections(struct shard_config *config)
{
    struct rlimit files = {.rlim_cur = 1024};
    getrlimit(RLIMIT_NOFILE, &files);
    uint64_t spare = SPARE_DESCRIPTORS + config->other_descriptors +
                     (uint64_t)DESCRIPTORS_PER_LOOP * config->lane_count;
    uint64_t least = spare + config->lane_count + 3; /* one worker, and psctl */
    config->max_descriptors = files.rlim_cur;
    config->max_connections =
        (uint32_t)min_u64(max_u64(files.rlim_cur, least) - spare, MAX_CONNECTIONS);
}

static int listen_on(struct server *server, const struct address *address, const struct log *log,
                     struct error *error)
{
    server->tcp = server->local =
        (struct listener){.net = &server->net, .accepted = accept_channel};
    if (address && net_listen(&server->tcp, address, error) < 0)
        return -1;
    if (net_listen_locally(&server->local, error) == 0)
        return 0;
    server->local.address[0] = '\0';
    if (address)
        log_warning(log, "%s; workers on this host will use TCP", error->text);
    return address ? 0 : -1;
}

/* Without a name of its own, others take the address that they see it at. */
static void name_self(struct server *server, const struct address *listen)
{
    bool any =
        !*listen->host || strcmp(listen->host, "0.0.0.0") == 0 || strcmp(listen->host, "::") == 0;
    const char *host = any ? "localhost:" : listen->text;
    snprintf(server->address, sizeof server->address, "%.*s%.8s", (int)(strrchr(host, ':') - host),
             host, strrchr(server->tcp.address, ':'));
}

uint32_t server_default_lanes(void)
{
    return (uint32_t)min_u64(divide_up((uint64_t)usable_cores(), 4), 4);
}

int server_open(struct server *server, struct shard_config config, const struct address *listen,
                struct error *error)
{
    *server = (struct server){.host = {host_on_lane, host_move, host_dial, host_wake, host_exit},
                              .secret = config.secret,
                              .moving = PTHREAD_MUTEX_INITIALIZER};
    if (net_init(&server->net, error) < 0)
        return -1;
    uv_loop_t *loop = &server->net.loop;
    uv_timer_init(loop, &server->tick);
    uv_async_init(loop, &server->wake, on_wake);
    uv_async_init(loop, &server->stop, on_stop);
    if (listen_on(server, listen, config.log, error) < 0)
        return -1;
    server->lanes = calloc(config.lane_count, sizeof *server->lanes);
    if (!server->lanes)
        return error_set(error, "out of memory");
    for (; server->lane_count < config.lane_count; server->lane_count++) {
        if (start_lane(&server->lanes[server->lane_count], error) < 0)
            return -1;
    }
    config.host = &server->host;
    config.now_ns = monotonic_ns;
    config.thread_cpu_ns = thread_cpu_ns;
    config.instance = net_entropy();
    config.local_address = server->local.address;
    if (listen)
        name_self(server, listen);
    config.address = server->address;
    net_identify_host(&config.machine, &config.network);
    limit_connections(&config);
    server->shard = shard_create(&config, uv_now(loop));
    if (!server->shard)
        return error_set(error, "out of memory");
    expect_heartbeats(server);
    uv_timer_start(&server->tick, on_tick, shard_tick_ms(server->shard),
                   shard_tick_ms(server->shard));
    return 0;
}

int server_run(struct server *server)
{
    uv_run(&server->net.loop, UV_RUN_DEFAULT);
    return server->status;
}

void server_stop(struct server *server)
{
    uv_async_send(&server->stop);
}

void server_close(struct server *server)
{
    if (!server->tick.loop)
        return;
    if (server->shard)
        shard_destroy(server->shard);
    server->shard = NULL;
    for (uint32_t i = 0; i < server->lane_count; i++)
        stop_lane(&server->lanes[i]);
    free(server->lanes);
    net_stop(&server->net);
    net_free(&server->net);
    server->tick.loop = NULL;
}
