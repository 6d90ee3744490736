/* Asks a shard for its report on one job, or on all. */
#pragma once

#include "proto/net/net.h"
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

    struct channel *channel;
    bool introduced, asking;
    uint64_t heard_ms, patience_ms;
    struct error failure; /* of the last question */
    bool refused;         /* that one, as opposed to silence */
};

/* Whether an answer may yet come. A shard has `patience_ms` of silence for it. */
bool probe_is_open(struct probe *probe);

/* Does nothing while a question is open. */
void probe_ask(struct probe *probe, const struct probe_target *shard);

/* A shard drops one that stays and is silent for its timeout. */
void probe_send_heartbeat(struct probe *probe);

void probe_close(struct probe *probe);
