/* Asks a shard for its report. */
#ifndef PSD_PSRUN_PROBE_H
#define PSD_PSRUN_PROBE_H

#include "proto/net/net.h"

struct probe {
    /* Set by the owner. Not called if the shard is out of reach. */
    void (*answered)(struct probe *probe, const Pb__ShardReport *report);
    bool follows; /* it stays connected, and is also answered unasked: see Status in psd.proto */

    struct channel *channel;
    bool introduced, asking;
    uint64_t heard_ms, patience_ms;
    struct error failure; /* of the last question */
    bool refused;         /* that one, as opposed to silence */
};

/* Whether an answer may yet come. A shard has `patience_ms` of silence for it. */
bool probe_is_open(struct probe *probe);

/* Does nothing while a question is open. `secret` is NULL or outlives the probe. */
void probe_ask(struct probe *probe, struct net *net, const char *address, struct secret *secret,
               uint64_t patience_ms);

/* A shard drops a follower that is silent for its timeout. */
void probe_send_heartbeat(struct probe *probe);

void probe_close(struct probe *probe);

#endif
