/* Takes in the files of checkpoints that other shards deposit with this one. */
#pragma once

#include <sys/queue.h>

#include "proto/net/net.h"
#include "psd/store/bundle.h"

struct depository {
    struct net *net;
    const struct place *place;
    uint32_t timeout_ms;

    /* On the loop. `stored` comes before the other shard is answered. */
    void (*stored)(struct depository *depository, const char *name, const struct part_file *file);
    void (*pruned)(struct depository *depository, const struct prunings *pruned);

    pthread_rwlock_t sweeping; /* as struct intake says */
    LIST_HEAD(, deposit) open; /* newest first. The loop must not stop before it is empty */
};

/* Takes over the channel, whose first frame that is. */
void depository_admit(struct depository *depository, struct channel *channel,
                      const Pb__Deposit *deposit);
