/* The trainer's own tracks of --trace. libworker adds those of the exchange and the shards. */
#pragma once

#include "trainer/backend/probe.h"

#include <libworker.h>

/* Where the tracks of one device go. */
struct timeline {
    lw_trace *trace; /* NULL without --trace */
    struct device *device;
    int number; /* among the worker's devices */
};

/* A probe for the device's track `what`, on the device's clock; without a trace, NULL. It can only
 * fail to record, so a lack of memory is NULL too. */
struct probe *timeline_probe(const struct timeline *timeline, const char *what);

/* The same on the host's clock, for what the device's thread does. It ignores the stream. */
struct probe *timeline_host_probe(const struct timeline *timeline, const char *what);

/* Waits for the probe's last slice, and frees it. Accepts NULL. */
void timeline_close_probe(struct probe *probe);
