#include "libworker/driver.h"

static struct driver *driver_of(struct client_host *host)
{
    return CONTAINER_OF(host, struct driver, host);
}

static struct channel *dial(struct client_host *host, const struct address *address, bool share)
{
    struct driver *driver = driver_of(host);
    struct arenas *arenas = driver->arenas;
    forks_hold();
    bool settled = arenas_settle(arenas);
    forks_allow();
    if (driver->secret && driver->secret->doubted)
        secret_refresh(driver->secret);
    if (!settled)
        return NULL;
    /* A gradient stays as it is until its chunk's value is back, or the arenas have been renewed.
     */
    if (arenas->fd >= 0)
        driver->net.lendable = (struct mapped_file){
            arenas->fd, arenas->size_bytes, (const uint8_t *)arenas->gradients, arenas->size_bytes};
    return net_dial(&driver->net, address, share ? arenas->fd : -1);
}

static int renew_arenas(struct client_host *host, struct error *error)
{
    forks_hold();
    int result = arenas_renew(driver_of(host)->arenas, error);
    forks_allow();
    return result;
}

static void on_timer(uv_timer_t *timer)
{
    struct driver *driver = CONTAINER_OF(timer, struct driver, timer);
    net_enter(&driver->net);
    driver->due_ms = UINT64_MAX;
    net_leave(&driver->net);
}

static void on_settled(struct net *net)
{
    struct driver *driver = CONTAINER_OF(net, struct driver, net);
    uint64_t now_ms = uv_now(&net->loop);
    uint64_t due_ms = client_poll(driver->client, now_ms);
    if (due_ms < driver->due_ms) {
        driver->due_ms = due_ms;
        uv_timer_start(&driver->timer, on_timer, max_u64(due_ms, now_ms + 1) - now_ms, 0);
    }
    if (driver->host.progressed)
        pthread_cond_broadcast(driver->progress);
    driver->host.progressed = false;
}

static void on_wake(uv_async_t *async)
{
    struct driver *driver = CONTAINER_OF(async, struct driver, wake);
    net_enter(&driver->net);
    if (driver->stopping) {
        client_destroy(driver->client);
        driver->client = NULL;
        net_stop(&driver->net);
    }
    net_leave(&driver->net);
}

static void *run(void *argument)
{
    struct driver *driver = argument;
    net_free(&driver->net); /* runs the loop until it is stopped */
    return NULL;
}

int driver_start(struct driver *driver, struct client_config config, struct error *error)
{
    driver->host = (struct client_host){.dial = dial, .renew_arenas = renew_arenas};
    driver->secret = config.secret;
    config.host = &driver->host;
    config.seed = net_entropy();
    if (net_init(&driver->net, error) < 0)
        return -1;
    driver->net.lock = driver->lock;
    driver->net.settled = on_settled;
    driver->due_ms = UINT64_MAX;
    uv_timer_init(&driver->net.loop, &driver->timer);
    uv_async_init(&driver->net.loop, &driver->wake, on_wake);
    driver->client = client_create(&config, uv_now(&driver->net.loop));
    if (!driver->client)
        error_format(error, "out of memory");
    else if (net_thread_start(&driver->thread, "lw-io", run, driver, error) == 0)
        return 0;
    if (driver->client)
        client_destroy(driver->client);
    driver->client = NULL;
    net_stop(&driver->net);
    net_free(&driver->net);
    return -1;
}

void driver_kick(struct driver *driver)
{
    if (driver->host.needs_poll && !driver->stopping)
        uv_async_send(&driver->wake);
}

void driver_stop(struct driver *driver)
{
    driver->stopping = true;
    uv_async_send(&driver->wake);
    pthread_mutex_unlock(driver->lock);
    pthread_join(driver->thread, NULL);
    pthread_mutex_lock(driver->lock);
}
