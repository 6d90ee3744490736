/* The thread of psd --metrics. It answers /healthz and /readyz by itself. For /metrics it asks the
 * control loop for a report, at most ten a second however many clients there are, and writes the
 * page. */
#pragma once

#include <uv.h>

#include "psd/metrics/http.h"
#include "psd/shard/shard.h"

/* It comes through a pipe, and `report` is then the reader's. */
struct delivery {
    uint8_t *report;
    size_t report_size;
    uint64_t cost_ns;
};

struct routes {
    /* Set by the owner. */
    const struct shard_config *config;
    uv_async_t *wanted;              /* asks for one delivery */
    const _Atomic uint64_t *beat_ns; /* when the control loop was last seen to turn */
    const char *_Atomic weakness;    /* and what shard_find_weakness() said then */

    struct event_base *loop;
    struct http http;
    struct event *pause, *delivered;
    bool asked;
    uint64_t started_ns, next_report_ns;
};

/* Takes the listening socket. Call routes_close() whatever the result. */
int routes_open(struct routes *routes, int listening_fd, int delivery_fd, struct error *error);
void routes_close(struct routes *routes);

/* The thread's function. It returns at the end of the pipe of deliveries. */
void *routes_run(void *routes);
