/* psd --metrics, on the control loop: it starts the thread of routes.h, and hands it reports. */
#pragma once

#include "psd/metrics/routes.h"
#include "psd/server.h"

/* The clients, the loop, the listener, the pipe and a file of /proc. */
#define EXPORTER_DESCRIPTORS (HTTP_MAX_CLIENTS + 8)

struct exporter {
    struct server *server;
    struct listener listener;
    uv_async_t wanted;
    uv_timer_t beat;
    _Atomic uint64_t beat_ns;
    int pipe_fds[2];
    struct routes routes;
    pthread_t thread;
    bool runs;
};

/* After server_open(), on the thread that is to run the server. `config` outlives the exporter. */
int exporter_open(struct exporter *exporter, struct server *server,
                  const struct shard_config *config, const struct address *address,
                  struct error *error);

/* Clients wait from exporter_open() until this, so no probe passes before the shard is ready. */
int exporter_start(struct exporter *exporter, struct error *error);

/* Before server_close(). `exporter` may be zeros, or have failed to open. */
void exporter_close(struct exporter *exporter);
