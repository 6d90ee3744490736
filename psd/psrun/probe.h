/* Asks a shard for its report, once. */
#ifndef PSD_PSRUN_PROBE_H
#define PSD_PSRUN_PROBE_H

#include "proto/net/net.h"

struct probe {
    /* Set by the owner. Not called if the shard is out of reach. */
    void (*answered)(struct probe *probe, const Pb__ShardReport *report);
    struct channel *channel; /* NULL unless a question is open */
    struct error failure;    /* of the last one */
};

/* Does nothing while a question is open. `secret` outlives the probe. */
void probe_ask(struct probe *probe, struct net *net, const char *address,
               const struct secret *secret);

#endif
