/* psd --metrics. HTTP has a thread of its own, which also writes the page. The control loop only
 * hands it a report, and however many clients ask, at most ten a second. */
#ifndef PSD_METRICS_EXPORTER_H
#define PSD_METRICS_EXPORTER_H

#include "psd/metrics/http.h"
#include "psd/server.h"

/* The clients, the loop, the listener and a file of /proc. */
#define EXPORTER_DESCRIPTORS (HTTP_MAX_CLIENTS + 8)

struct exporter {
    struct server *server;
    const struct shard_config *config;
    uint64_t started_ns;

    /* On the control loop. */
    uv_async_t wanted;
    uv_timer_t beat;
    _Atomic uint64_t beat_ns;

    /* The control loop fills this once for each `wanted`, and sets `filled` last. */
    struct delivery {
        uint8_t *report;
        size_t report_size;
        struct shard_counts counts;
        uint64_t cost_ns;
    } delivery;
    _Atomic bool filled;

    /* On its own thread. */
    struct net net;
    pthread_t thread;
    bool runs;
    struct http_server http;
    uv_async_t delivered, stop;
    uv_timer_t pause;
    bool asked;
    uint64_t next_report_ms;
};

/* After server_open(), on the thread that is to run the server. `config` outlives the exporter. */
int exporter_open(struct exporter *exporter, struct server *server,
                  const struct shard_config *config, const struct address *address,
                  struct error *error);

/* Clients wait from exporter_open() until this, so no probe passes before the shard is ready. */
int exporter_start(struct exporter *exporter, struct error *error);

/* Before server_close(). `exporter` may be zeros, or have failed to open. */
void exporter_close(struct exporter *exporter);

#endif
