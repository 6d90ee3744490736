/* Which task runs which shards and workers.
 *
 * Worker i runs in task i modulo the number of tasks. The shards go in turn to the hosts that have
 * no worker or, if there are none, to all hosts; a host's first task runs them. Shards that
 * sit beside workers on several hosts keep copies, since one lost host would else end the job. */
#pragma once

#include <jansson.h>

#include "proto/address.h"
#include "proto/bounds.h"

struct task {
    /* What it said of itself. */
    char host[ADDRESS_BYTES];
    char address[ADDRESS_BYTES]; /* at which other hosts reach it. Empty on task 0's host */
    char door[ADDRESS_BYTES];    /* the name or address by which it reached task 0's host */
    int cpu_mark, gpu_mark;

    /* Dealt. */
    int leader; /* the first task of its host */
    bool host_has_workers;

    int door_port; /* on which it would listen as the chief, or 0 */
    bool lost;
};

struct deal {
    struct task *tasks;
    int task_count, host_count, worker_count;
    int shard_count; /* 0 before deal_out(): one for each host that takes shards */
    int copies;      /* the same: 2 beside workers on several hosts */
    int chief;       /* the task that deals */
    struct {
        int task, port;
        bool lost; /* with its task, or after too many restarts */
    } shards[MAX_SHARDS];
};

void deal_out(struct deal *deal);

/* The numbers of the task's shards. */
json_t *deal_shards(const struct deal *deal, int task);

/* For each of its workers, the eight numbers of a `struct seat`. */
json_t *deal_seats(const struct deal *deal, int task);

/* Where the chief reaches the shard. */
void deal_address(const struct deal *deal, int shard, char text[ADDRESS_BYTES]);

/* Where `task` reaches those that are not lost, as for --ps. */
json_t *deal_servers(const struct deal *deal, int task);

int deal_count_live_shards(const struct deal *deal);

/* The first after `shard` that is not lost, in a circle. `shard` itself if there is no other. */
int deal_next_shard(const struct deal *deal, int shard);

/* The task that is to be the chief once the chief is lost, or -1 if the job cannot outlive that. */
int deal_heir(const struct deal *deal);
