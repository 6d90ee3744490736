/* What bounded a run, from where its time went, and what to try. */
#pragma once

#include "proto/base/text.h"

#include <stdbool.h>
#include <stdint.h>

/* Of this worker's timed steps. What it did not spend waiting, it computed. */
struct time_spent {
    double seconds;
    double input_seconds, exchange_seconds; /* waiting for each */
    double chore_seconds;                   /* evaluating and saving */

    /* Parts of the wait for the exchange. */
    double rejoin_seconds; /* in steps that ended with joining again */
    double stall_seconds;  /* in a step that never ended */

    /* As the shards tell it: see lw_waits. */
    double for_others_seconds, for_worker_seconds, for_links_seconds, for_last_seconds;
    double by_others_seconds, shard_cpu_seconds;
    double round_trip_seconds, io_cpu_seconds;
    int worker, shard, io_threads, connections;
    char worker_name[80];

    int64_t bytes_sent, bytes_received;
    int64_t steps, late_steps, rejoins;
};

/* What the advice depends on. */
struct setting {
    bool on_cpu, emulated, evaluates_only;
    bool embedded, over_tcp, fp32_wire, int8_wire, async;
    int cores, workers, shards;
    bool all_reduces;           /* so that no step can go on without the slowest */
    struct shell_word job_flag; /* for psctl */
};

struct bound {
    const char *cause; /* "compute", "input", "link", "worker", "shards" or "fault" */
    const char *limit; /* of this worker's link: "rate", "delay" or "cpu". Otherwise NULL */
    double share;      /* of the time, from 0 to 1 */
    int worker;        /* the id of the one to blame, or 0 */
    char sentence[768];
};

/* `spent->seconds` is above 0. */
struct bound bound_find(const struct time_spent *spent, const struct setting *setting);
