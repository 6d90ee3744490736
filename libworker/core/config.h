/* What a client is given, and every part of it reads. */
#pragma once

#include "libworker/core/tracer.h"
#include "libworker/libworker.h"
#include "proto/base/log.h"
#include "proto/call.h"
#include "proto/layout.h"

#define CLIENT_WAIT 100 /* beside the codes of enum lw_result, as is the next */
#define ROWS_VOID 101   /* the call is for a step that no longer counts */

enum farewell {
    FAREWELL_FINISH,
    FAREWELL_LEAVE, /* the job stays unfinished */
    FAREWELL_HURRY, /* the same, within a few seconds */
};

enum dialled {
    DIAL_CONTROL,
    DIAL_SHARED, /* a listener on this host is offered the arenas */
    DIAL_PAYLOADS,
};

struct client_host {
    /* NULL when out of memory. After a renewal, none is DIAL_SHARED until one comes while the
     * caller holds no buffer. */
    struct channel *(*dial)(struct client_host *host, const struct address *address,
                            enum dialled dialled);

    /* Moves both arenas to new pages at the same addresses, out of reach of every shard. The
     * caller may be reading values and writing gradients meanwhile. */
    int (*renew_arenas)(struct client_host *host, struct error *error);

    /* Set by the client, and cleared by the host. */
    bool needs_poll, progressed;
    /* Set by the client. The caller may hold buffers, so a dial must leave renewed arenas alone. */
    bool in_job;
};

/* What it points to outlives the client. */
struct client_config {
    Pb__Job *spec; /* checked. Terms that it leaves open are filled in from the running job */
    const struct layout *layout;
    const struct address *addresses; /* as the user lists them */
    uint32_t address_count; /* the client fills this in, from the layout that it is given */
    float *values, *gradients;
    const float *const *initial; /* by variable, or NULL; read until client_join() is done */
    const union tuning *tunings; /* by group; read at each push */
    const char *name, *job;      /* of this worker, and of its job */
    struct seat seat;
    uint64_t samples;
    uint32_t quorum;
    uint32_t place; /* as in Enlist */
    bool restart, observer, tcp_only;
    bool rdma;        /* the host moves each DIAL_PAYLOADS connection to RDMA */
    bool keeps_state; /* stay with the shards after LW_DONE, until client_leave() */
    bool stores;      /* the caller stores the values before it finishes */
    uint64_t seed;    /* random */
    struct secret *secret;
    const struct log *log;
    struct tracer *tracer; /* may be NULL */
    struct client_host *host;
};
