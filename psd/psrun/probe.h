/* Asks a shard for its report on one job, on all, or on its set. A set sends the question about one
 * job on to the member that has its token queue. */
#pragma once

#include "proto/net/net.h"
#include "proto/shard_set.h"
#include "psd/psrun/settings.h"

struct probe_target {
    struct net *net;
    const struct settings *settings;
    struct secret *secret; /* NULL, or outlives the probe */
    char address[ADDRESS_BYTES];
};

struct probe {
    /* Set by the owner. Not called if the shard is out of reach. */
    void (*answered)(struct probe *probe, Pb__ShardReport *const *reports, size_t count);
    const char *job; /* NULL for all, without their workers */
    bool stays;      /* connected. One with a `job` is also answered unasked: see Status */
    void (*surveyed)(struct probe *probe, const Pb__SetReport *set); /* in place of `answered`, */
    const char *lost;                                                /* with this as in Survey */

    struct probe_target target;
    struct remote remote; /* only its address and post */
    struct channel *channel;
    bool introduced, asking;
    uint64_t heard_ms, patience_ms;
    struct error failure; /* of the last question */
    bool failed, refused; /* that one; the latter as opposed to silence */
    bool in_set;          /* the shard, as its last list of all jobs says */
};

/* Whether an answer may yet come. A shard has `patience_ms` of silence for it. */
bool probe_is_open(struct probe *probe);

/* Does nothing while a question is open. */
void probe_ask(struct probe *probe, const struct probe_target *shard);

/* A shard drops one that stays and is silent for its timeout. */
void probe_send_heartbeat(struct probe *probe);

void probe_close(struct probe *probe);
