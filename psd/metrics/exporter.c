#include "psd/metrics/exporter.h"

#include <stdlib.h>
#include <unistd.h>

#define BEAT_MS 500

static void on_beat(uv_timer_t *timer)
{
    struct exporter *exporter = CONTAINER_OF(timer, struct exporter, beat);
    exporter->routes.weakness = shard_find_weakness(exporter->server->shard);
    exporter->beat_ns = monotonic_ns();
}

/* One is wanted at a time, so the pipe has room. */
static void on_wanted(uv_async_t *async)
{
    struct exporter *exporter = CONTAINER_OF(async, struct exporter, wanted);
    struct delivery delivery = {0};
    uint64_t began_ns = monotonic_ns();
    delivery.report = shard_report(exporter->server->shard, &delivery.report_size);
    delivery.cost_ns = monotonic_ns() - began_ns;
    if (write(exporter->pipe_fds[1], &delivery, sizeof delivery) < 0)
        free(delivery.report);
}

int exporter_open(struct exporter *exporter, struct server *server,
                  const struct shard_config *config, const struct address *address,
                  struct error *error)
{
    if (uv_pipe(exporter->pipe_fds, 0, 0) < 0)
        return error_set(error, "--metrics: out of descriptors");
    exporter->server = server;
    exporter->routes = (struct routes){config, &exporter->wanted, .beat_ns = &exporter->beat_ns};
    uv_async_init(&server->net.loop, &exporter->wanted, on_wanted);
    uv_timer_init(&server->net.loop, &exporter->beat);
    uv_timer_start(&exporter->beat, on_beat, 0, BEAT_MS);
    int fd = net_bind(address, "--metrics", &exporter->listener, error);
    return fd < 0 ? -1 : routes_open(&exporter->routes, fd, exporter->pipe_fds[0], error);
}

int exporter_start(struct exporter *exporter, struct error *error)
{
    on_beat(&exporter->beat);
    if (net_thread_start(&exporter->thread, "psd-metrics", routes_run, &exporter->routes, error))
        return -1;
    exporter->runs = true;
    log_info(exporter->routes.config->log, "serving /metrics and /healthz on %s",
             exporter->listener.address);
    return 0;
}

void exporter_close(struct exporter *exporter)
{
    if (!exporter->server)
        return;
    close(exporter->pipe_fds[1]);
    if (exporter->runs)
        pthread_join(exporter->thread, NULL);
    routes_close(&exporter->routes);
    close(exporter->pipe_fds[0]);
}
