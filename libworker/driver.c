#include "libworker/driver.h"

#include "proto/base/cores.h"
#include "proto/net/rdma.h"

/* The rest of the machine is for the training. */
#define CORES_PER_THREAD 4
#define MOST_CHOSEN_THREADS 16

/* For less in one read or write, waking another thread would cost more than it saves. */
#define WORTH_A_THREAD_BYTES (64 * KIB)

struct io_thread {
    struct driver *driver;
    struct net net;
    pthread_t thread;
    uv_async_t wake;
    uv_timer_t timer;
    int64_t taken_cpu_ns;
};

static _Thread_local struct io_thread *this_thread;

static uint64_t now_ms(void)
{
    return monotonic_ns() / 1000000; /* each loop's own clock lags by another amount */
}

/* ---- A thread */

static void on_timer(uv_timer_t *timer)
{
    struct io_thread *self = CONTAINER_OF(timer, struct io_thread, timer);
    net_enter(&self->net);
    self->driver->due_ms = UINT64_MAX;
    net_leave(&self->net);
}

static void on_settled(struct net *net)
{
    struct io_thread *self = CONTAINER_OF(net, struct io_thread, net);
    struct driver *driver = self->driver;
    if (!driver->client)
        return;
    uint64_t polled_ms = now_ms(), due_ms = client_poll(driver->client, polled_ms);
    if (due_ms < driver->due_ms) {
        driver->due_ms = due_ms;
        uv_update_time(&net->loop);
        uv_timer_start(&self->timer, on_timer, max_u64(due_ms, polled_ms + 1) - polled_ms, 0);
    }
    if (driver->host.progressed)
        pthread_cond_broadcast(driver->progress);
    driver->host.progressed = false;
}

static void on_wake(uv_async_t *async)
{
    struct io_thread *self = CONTAINER_OF(async, struct io_thread, wake);
    struct driver *driver = self->driver;
    net_enter(&self->net);
    if (driver->stopping) {
        if (driver->client)
            client_destroy(driver->client);
        driver->client = NULL;
        net_stop(&self->net);
    }
    net_leave(&self->net);
}

static void *run(void *argument)
{
    this_thread = argument;
    net_free(&this_thread->net); /* runs the loop until it is stopped */
    return NULL;
}

static int add_thread(struct driver *driver, struct error *error)
{
    struct io_thread *added = calloc(1, sizeof *added);
    if (!added)
        return error_set(error, "out of memory");
    if (net_init(&added->net, error) == 0) {
        added->driver = driver;
        added->net.lock = driver->lock;
        added->net.convoy = &driver->convoy;
        added->net.settled = on_settled;
        added->net.wake = &added->wake;
        uv_timer_init(&added->net.loop, &added->timer);
        uv_async_init(&added->net.loop, &added->wake, on_wake);
        if (net_thread_start(&added->thread, "lw-io", run, added, error) == 0) {
            driver->threads[driver->thread_count++] = added;
            return 0;
        }
        net_stop(&added->net);
        net_free(&added->net);
    }
    free(added);
    return -1;
}

/* Threads start as they are needed. Where none can, those that run will do. */
static struct io_thread *take_turn(struct driver *driver)
{
    struct error ignored;
    if (driver->turn == driver->thread_count &&
        (driver->turn == driver->most_threads || driver->stopping ||
         add_thread(driver, &ignored) < 0))
        driver->turn = 0;
    return driver->threads[driver->turn++];
}

/* ---- The client's host */

static struct driver *driver_of(struct client_host *host)
{
    return CONTAINER_OF(host, struct driver, host);
}

static struct channel *dial(struct client_host *host, const struct address *address,
                            enum dialled dialled)
{
    struct driver *driver = driver_of(host);
    struct arenas *arenas = driver->arenas;
    struct net *net = &this_thread->net;
    forks_hold();
    bool settled = host->in_job || arenas_settle(arenas);
    forks_allow();
    if (driver->secret && driver->secret->doubted)
        secret_refresh(driver->secret);
    if (!settled)
        return NULL;
    /* A gradient stays as it is until its chunk's value is back, or the arenas have been renewed.
     */
    net->lendable = (struct mapped_file){0};
    if (arenas->fd >= 0 && !arenas->next_gradients)
        net->lendable = (struct mapped_file){
            arenas->fd, arenas->size_bytes, (const uint8_t *)arenas->gradients, arenas->size_bytes};
    struct channel *channel = net_dial(net, address, dialled == DIAL_SHARED ? arenas->fd : -1);
    if (channel && dialled == DIAL_PAYLOADS && driver->rdma)
        rdma_allow(channel);
    if (channel && dialled == DIAL_PAYLOADS)
        net_keep_abreast(channel);
    if (channel && dialled == DIAL_PAYLOADS)
        net_hand_over(channel, &take_turn(driver)->net, WORTH_A_THREAD_BYTES);
    else if (channel)
        net_hand_over(channel, &driver->threads[0]->net, 0);
    if (dialled == DIAL_CONTROL)
        driver->turn = 0; /* so that joining again starts no more threads */
    return channel;
}

static int renew_arenas(struct client_host *host, struct error *error)
{
    forks_hold();
    int result = arenas_renew(driver_of(host)->arenas, error);
    forks_allow();
    return result;
}

/* ---- For the owner */

int driver_start(struct driver *driver, struct client_config config, struct error *error)
{
    driver->host = (struct client_host){.dial = dial, .renew_arenas = renew_arenas};
    driver->secret = config.secret;
    driver->rdma = config.rdma;
    if (config.rdma && rdma_check(config.log, error) < 0)
        return -1;
    driver->due_ms = UINT64_MAX;
    forks_hold(); /* counting the cores opens files */
    if (!driver->most_threads)
        driver->most_threads = (uint32_t)min_u64(
            divide_up((uint64_t)usable_cores(), CORES_PER_THREAD), MOST_CHOSEN_THREADS);
    forks_allow();
    config.host = &driver->host;
    config.seed = net_entropy();
    driver->client = client_create(&config, now_ms());
    if (!driver->client)
        return error_set(error, "out of memory");
    if (add_thread(driver, error) == 0)
        return 0;
    client_destroy(driver->client);
    driver->client = NULL;
    return -1;
}

void driver_kick(struct driver *driver)
{
    if (driver->host.needs_poll && !driver->stopping)
        uv_async_send(&driver->threads[0]->wake);
}

void driver_take_waits(struct driver *driver, lw_waits *waits)
{
    waits->io_threads = (int)driver->most_threads;
    for (uint32_t i = 0; i < driver->thread_count && !driver->stopping; i++) {
        struct io_thread *each = driver->threads[i];
        clockid_t clock = 0;
        struct timespec used;
        if (pthread_getcpuclockid(each->thread, &clock) != 0 || clock_gettime(clock, &used) != 0)
            continue;
        int64_t cpu_ns = used.tv_sec * 1000000000 + used.tv_nsec;
        if (cpu_ns - each->taken_cpu_ns > waits->io_cpu_ns)
            waits->io_cpu_ns = cpu_ns - each->taken_cpu_ns;
        each->taken_cpu_ns = cpu_ns;
    }
}

void driver_count_bytes(const struct driver *driver, lw_stats *stats)
{
    stats->bytes_sent = (int64_t)driver->bytes_sent;
    stats->bytes_received = (int64_t)driver->bytes_received;
    for (uint32_t i = 0; i < driver->thread_count; i++) {
        stats->bytes_sent += (int64_t)driver->threads[i]->net.bytes_sent;
        stats->bytes_received += (int64_t)driver->threads[i]->net.bytes_received;
    }
}

void driver_stop(struct driver *driver)
{
    driver->stopping = true;
    for (uint32_t i = 0; i < driver->thread_count; i++)
        uv_async_send(&driver->threads[i]->wake);
    pthread_mutex_unlock(driver->lock);
    for (uint32_t i = 0; i < driver->thread_count; i++)
        pthread_join(driver->threads[i]->thread, NULL);
    pthread_mutex_lock(driver->lock);
    while (driver->thread_count > 0) {
        struct io_thread *ended = driver->threads[--driver->thread_count];
        driver->bytes_sent += ended->net.bytes_sent;
        driver->bytes_received += ended->net.bytes_received;
        free(ended);
    }
}
