#include "libworker/embedded.h"

#include <stdlib.h>

#include "psd/server.h"

/* Its workers share its fate, and one that stops in a debugger is not dead. */
#define TIMEOUT_MS (24 * 3600 * 1000)

struct embedded {
    struct server server;
    struct log log;
    pthread_t thread;
    uv_sem_t stopped;
};

/* Closing writes to sockets, so it belongs on a thread that takes no SIGPIPE. */
static void *serve(void *argument)
{
    struct embedded *embedded = argument;
    server_run(&embedded->server);
    uv_sem_wait(&embedded->stopped);
    server_close(&embedded->server);
    return NULL;
}

struct embedded *embedded_start(const struct log *log, struct secret *secret, struct error *error)
{
    struct embedded *embedded = calloc(1, sizeof *embedded);
    if (!embedded) {
        error_format(error, "out of memory");
        return NULL;
    }
    /* The worker's own lines already tell of joins, waits and dropped gradients. */
    embedded->log = *log;
    if (log->level == LOG_INFO)
        embedded->log.level = LOG_WARNING;
    forks_hold(); /* this reads the cgroup's files */
    uint32_t lane_count = server_default_lanes();
    forks_allow();
    struct shard_config config = {
        .count = 1,
        .lane_count = lane_count,
        .timeout_ms = TIMEOUT_MS,
        .step_timeout_ms = DEFAULT_STEP_TIMEOUT_MS,
        .max_bytes = UINT64_MAX,
        .secret = secret,
        .log = &embedded->log,
    };
    uv_sem_init(&embedded->stopped, 0);
    if (server_open(&embedded->server, config, NULL, error) == 0 &&
        net_thread_start(&embedded->thread, "psd", serve, embedded, error) == 0)
        return embedded;
    error_prepend(error, "cannot start the embedded shard");
    server_close(&embedded->server);
    uv_sem_destroy(&embedded->stopped);
    free(embedded);
    return NULL;
}

const char *embedded_address(const struct embedded *embedded)
{
    return embedded->server.local.address;
}

void embedded_stop(struct embedded *embedded)
{
    if (!embedded)
        return;
    server_stop(&embedded->server);
    uv_sem_post(&embedded->stopped);
    pthread_join(embedded->thread, NULL);
    uv_sem_destroy(&embedded->stopped);
    free(embedded);
}
