#include "psd/psrun/deal.h"

#include <stdio.h>
#include <string.h>

#include "psd/psrun/place.h"
#include "psd/psrun/seat.h"

static void find_hosts(struct deal *deal)
{
    for (int i = 0; i < deal->task_count; i++) {
        struct task *task = &deal->tasks[i];
        while (strcmp(deal->tasks[task->leader].host, task->host) != 0)
            task->leader++;
        deal->host_count += task->leader == i;
        deal->tasks[task->leader].host_has_workers |= i < deal->worker_count;
    }
}

void deal_out(struct deal *deal)
{
    find_hosts(deal);
    int spare_hosts = 0;
    for (int i = 0; i < deal->task_count; i++)
        spare_hosts += deal->tasks[i].leader == i && !deal->tasks[i].host_has_workers;
    if (deal->shard_count == 0)
        deal->shard_count = (int)min_u64(spare_hosts ? spare_hosts : deal->host_count, MAX_SHARDS);
    for (int i = 0, shard = 0; shard < deal->shard_count; i = (i + 1) % deal->task_count) {
        if (deal->tasks[i].leader == i && !(spare_hosts && deal->tasks[i].host_has_workers))
            deal->shards[shard++].task = i;
    }
    bool spread = deal->host_count > 1 && deal->shard_count > 1;
    if (deal->copies == 0)
        deal->copies = !spare_hosts && spread && deal->shard_count <= MAX_MEMBERS ? 2 : 1;
}

json_t *deal_shards(const struct deal *deal, int task)
{
    json_t *numbers = json_array();
    for (int i = 0; i < deal->shard_count; i++) {
        if (deal->shards[i].task == task)
            json_array_append_new(numbers, json_integer(i));
    }
    return numbers;
}

static void count_in(struct share *share, bool shares, bool earlier)
{
    share->count += shares;
    share->index += shares && earlier;
}

json_t *deal_seats(const struct deal *deal, int task)
{
    const struct task *own = &deal->tasks[task];
    json_t *seats = json_array();
    for (int rank = task; rank < deal->worker_count; rank += deal->task_count) {
        struct share host = {0}, cpus = {0}, gpus = {0};
        for (int i = 0; i < deal->worker_count; i++) {
            const struct task *other = &deal->tasks[i % deal->task_count];
            bool near = other->leader == own->leader;
            count_in(&host, near, i < rank);
            count_in(&cpus, near && other->cpu_mark == own->cpu_mark, i < rank);
            count_in(&gpus, near && other->gpu_mark == own->gpu_mark, i < rank);
        }
        json_array_append_new(seats, json_pack("[iiiiiiii]", rank, deal->worker_count, host.index,
                                               host.count, cpus.index, cpus.count, gpus.index,
                                               gpus.count));
    }
    return seats;
}

static void address_from(const struct deal *deal, int shard, int task, char text[ADDRESS_BYTES])
{
    const char *host = deal->tasks[deal->shards[shard].task].address;
    if (deal->host_count == 1)
        host = "127.0.0.1";
    place_join_address(text, *host ? host : deal->tasks[task].door,
                       (unsigned)deal->shards[shard].port);
}

void deal_address(const struct deal *deal, int shard, char text[ADDRESS_BYTES])
{
    address_from(deal, shard, deal->chief, text);
}

json_t *deal_servers(const struct deal *deal, int task)
{
    static char list[MAX_SHARDS * ADDRESS_BYTES];
    size_t used = 0;
    for (int i = 0; i < deal->shard_count; i++) {
        if (deal->shards[i].lost)
            continue;
        address_from(deal, i, task, list + used);
        used += strlen(list + used);
        list[used++] = ',';
    }
    return json_stringn(list, used ? used - 1 : 0);
}

int deal_count_live_shards(const struct deal *deal)
{
    int count = 0;
    for (int i = 0; i < deal->shard_count; i++)
        count += !deal->shards[i].lost;
    return count;
}

int deal_next_shard(const struct deal *deal, int shard)
{
    for (int i = 1; i < deal->shard_count; i++) {
        if (!deal->shards[(shard + i) % deal->shard_count].lost)
            return (shard + i) % deal->shard_count;
    }
    return shard;
}

int deal_heir(const struct deal *deal)
{
    int heir = -1;
    for (int i = 0; i < deal->shard_count; i++) {
        int task = deal->shards[i].task;
        if (task == deal->chief && deal->copies < 2)
            return -1;
        if (heir < 0 && task != deal->chief && !deal->tasks[task].lost &&
            deal->tasks[task].door_port)
            heir = task;
    }
    return heir;
}
