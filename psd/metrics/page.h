/* A shard's metrics in Prometheus' text format, version 0.0.4. docs/monitoring.md lists them. */
#ifndef PSD_METRICS_PAGE_H
#define PSD_METRICS_PAGE_H

#include <stdio.h>

#include "psd/shard/shard.h"

#define PAGE_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct page_facts {
    const struct shard_config *config;
    const Pb__ShardReport *report;
    uint64_t started_ns; /* on the report's clock */
};

/* Adds what the kernel knows of this process. */
void page_write(FILE *out, const struct page_facts *facts);

#endif
