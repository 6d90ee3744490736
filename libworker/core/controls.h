/* A worker's control connections, one to each shard: dialling, heartbeats, the news that it carries
 * from shard to shard, and fetching the shards' slices for a tracer. */
#pragma once

#include "libworker/core/membership.h"
#include "libworker/core/routing.h"

struct control {
    struct remote remote;
    struct controls *set;
    bool expected;      /* an answer, in this phase */
    bool busy;          /* its lanes are in a long pass, and cannot speak */
    bool full;          /* as in Heartbeat */
    uint64_t redial_ms; /* 0 until the next poll sets it */
    uint32_t backoff_ms;
    uint32_t dials;         /* since it was last welcomed */
    struct address dialled; /* which is another member's on a detour */
    uint32_t other_secrets; /* refusals in a row */
    uint32_t trips;         /* Slices that it has answered with */
    struct error trouble;   /* why it is not connected */
    struct error awaited;   /* what the shard says that it waits for */
};

/* How the control and data connections report. The first two close them all. */
struct connection_hooks {
    void *owner;
    void (*lost)(void *owner, const struct control *shard, const char *reason);
    void (*failed)(void *owner, int code, const char *reason);
    int (*receive)(void *owner, struct control *from, const struct frame *frame,
                   struct error *error);
    void (*drained)(void *owner, const struct control *control);
    void (*news)(void *owner, const struct frame *frame); /* Gone or Discord, which may close all */
    void (*resumed)(void *owner,
                    struct control *control); /* it is welcomed, in place of a lost one */
    bool (*has_open_grants)(void *owner);     /* so a shard may yet write the arenas */
};

struct controls {
    const struct client_config *config;
    const struct membership *member;
    struct routing *routing;
    struct connection_hooks hooks;
    /* Makes all that goes by shard anew, `listed` too, for so many. False when out of memory. */
    bool (*resize)(struct controls *controls, uint32_t count);
    struct control *listed;
    struct shard_set shards;
    uint32_t resuming;   /* controls */
    bool founding;       /* it has told the shards of each other, and awaits a Route */
    uint32_t expected;   /* answers */
    uint32_t timeout_ms; /* the shortest of any shard, or 0 */
    uint64_t rosters;    /* that it has carried */
    uint64_t ask_slices_ms;
};

/* Once all have said who they are. */
static inline struct control *controls_shard(const struct controls *controls, uint32_t index)
{
    return CONTAINER_OF(controls->shards.by_index[index], struct control, remote);
}

/* Takes the addresses from the route, or else the config. False when out of memory. */
bool controls_init(struct controls *controls);

/* Once all have said who they are: whether the worker can go on with them, or -1. */
int controls_found_set(struct controls *controls, struct error *error);

/* Whether the worker stays in the job when it loses a connection, since a copy may take over. */
bool controls_can_mend(const struct controls *controls);
void control_note_mended(struct control *control);

/* Dials while the phase is PHASE_CONNECTING, and for a take-over. Returns when it is due again. */
uint64_t controls_poll(struct controls *controls, uint64_t now_ms);

void controls_tick(struct controls *controls, uint64_t awake_ms, const Pb__Heartbeat *heartbeat);
void controls_ask_slices(struct controls *controls);
void controls_forget_troubles(struct controls *controls);
void controls_close(struct controls *controls);

void control_expect(struct control *control, bool expected);

/* Sends a message whose answer is expected. */
void control_request(struct control *control, const ProtobufCMessage *message);
