/* The psd processes of one task. Each keeps its port from before it starts to the job's end. */
#pragma once

#include "psd/psrun/child.h"
#include "psd/psrun/probe.h"
#include "psd/psrun/trust.h"

struct shard_process {
    /* Set by the owner. */
    const struct settings *settings;
    int index, count, local_index, copies;
    const char *host; /* to listen on; empty for every address */
    const struct trust *trust;

    struct child child;
    int port;
    struct probe probe;
    bool answered; /* at least once */
    int restarts;
    uint64_t restart_at_ms; /* unless 0 */
};

/* Starts it, or starts it again. Returns an exit status. */
int shard_process_start(struct shard_process *shard, uv_loop_t *loop, struct error *error);

/* Sets `answered` later, if it does. */
void shard_process_ask(struct shard_process *shard, struct net *net);

/* The signal that stops a shard. */
int shards_stop_signal(void);

/* The flags by which psctl reaches that job, each after a space. Valid until the next call. */
const char *shards_psctl_flags(const struct trust *trust, const char *servers, const char *job);

/* Starts `psctl checkpoint`, without its output: the shards log the outcome, and a job that has
 * ended needs none. Returns an exit status. */
int shards_order_checkpoint(struct child *psctl, const char *servers, const char *job,
                            const char *secret_file, struct error *error);
