/* A shard's metrics in Prometheus' text format, version 0.0.4. docs/monitoring.md lists them. */
#pragma once

#include <event2/buffer.h>

#include "psd/shard/shard.h"

#define PAGE_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Appends the page to `out`, with what the kernel knows of this process. `started_ns` is on the
 * reports' clock. Returns false when out of memory. */
bool page_write(struct evbuffer *out, const struct shard_config *config,
                const Pb__JobReports *reports, uint64_t started_ns);
