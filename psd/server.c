#include "psd/server.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "proto/base/cores.h"

/* Kept free of connections, so that a checkpoint can always be written. */
#define SPARE_DESCRIPTORS 32
#define DESCRIPTORS_PER_LOOP 5
#define MAX_CONNECTIONS 65536

struct lane_thread {
    struct net net;
    pthread_t thread;
    uv_async_t wake;
    uv_sem_t done;
    void (*_Atomic call)(void *);
    void *argument;
};

/* ---- Lanes */

static void on_call(uv_async_t *async)
{
    struct lane_thread *lane = CONTAINER_OF(async, struct lane_thread, wake);
    void (*call)(void *) = lane->call;
    if (!call)
        return;
    lane->call = NULL;
    call(lane->argument);
    uv_sem_post(&lane->done);
    net_leave(&lane->net);
}

static void call_lane(struct lane_thread *lane, void (*call)(void *), void *argument)
{
    lane->argument = argument;
    lane->call = call;
    uv_async_send(&lane->wake);
    uv_sem_wait(&lane->done);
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
    uv_sem_init(&lane->done, 0);
    uv_async_init(&lane->net.loop, &lane->wake, on_call);
    if (net_thread_start(&lane->thread, "psd-lane", run_lane, lane, error) == 0)
        return 0;
    net_stop(&lane->net);
    net_free(&lane->net);
    return -1;
}

static void stop_net(void *net)
{
    net_stop(net);
}

static void stop_lane(struct lane_thread *lane)
{
    call_lane(lane, stop_net, &lane->net);
    pthread_join(lane->thread, NULL);
    net_free(&lane->net);
    uv_sem_destroy(&lane->done);
}

/* ---- The shard's host */

static struct server *server_of(struct shard_host *host)
{
    return CONTAINER_OF(host, struct server, host);
}

static void host_on_lane(struct shard_host *host, uint32_t lane, void (*call)(void *),
                         void *argument)
{
    call_lane(&server_of(host)->lanes[lane], call, argument);
}

static struct channel *host_move(struct shard_host *host, uint32_t lane, struct channel *channel)
{
    return net_move(&server_of(host)->lanes[lane].net, channel);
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

static void on_tick(uv_timer_t *timer)
{
    struct server *server = CONTAINER_OF(timer, struct server, tick);
    shard_tick(server->shard, uv_now(timer->loop));
    net_leave(&server->net);
}

static void accept_channel(struct listener *listener, struct channel *channel)
{
    shard_accept(CONTAINER_OF(listener->net, struct server, net)->shard, channel);
}

static uint32_t connection_limit(const struct shard_config *config)
{
    struct rlimit files = {.rlim_cur = 1024};
    getrlimit(RLIMIT_NOFILE, &files);
    uint64_t spare = SPARE_DESCRIPTORS + config->other_descriptors +
                     (uint64_t)DESCRIPTORS_PER_LOOP * config->lane_count;
    return (uint32_t)min_u64(max_u64(files.rlim_cur, spare + 4) - spare, MAX_CONNECTIONS);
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

uint32_t server_default_lanes(void)
{
    return (uint32_t)min_u64(divide_up((uint64_t)usable_cores(), 4), 4);
}

int server_open(struct server *server, struct shard_config config, const struct address *listen,
                struct error *error)
{
    *server = (struct server){.host = {host_on_lane, host_move, host_wake, host_exit}};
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
    config.max_connections = connection_limit(&config);
    server->shard = shard_create(&config, uv_now(loop));
    if (!server->shard)
        return error_set(error, "out of memory");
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
