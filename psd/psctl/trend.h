/* What a job has done lately: rates from the counters in successive reports, and its stragglers. */
#pragma once

#include "psd/psctl/status.h"

#define TREND_MARKS 16

/* Earlier reports of one shard, about a second apart or more. Starts as zeros. */
struct trend {
    struct mark {
        uint64_t instance, clock_ns;
        struct point point;
        Pb__WorkerReport *workers; /* by id, and without their strings */
        size_t worker_count;
    } marks[TREND_MARKS]; /* oldest first */
    uint32_t count;
};

/* Gives the status a null for every rate. */
void trend_begin(json_t *status);

/* Adds what this shard's newest report shows to the status, and remembers the report. */
void trend_add(struct trend *trend, const struct terminal *terminal, json_t *status);

/* After all shards: marks the stragglers, and the backups that are left behind. */
void trend_judge(json_t *status);

void trend_free(struct trend *trend);
