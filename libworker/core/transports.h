/* The ways in which tensors get between a worker and a lane. Their headers always travel as frames.
 * A new way is a row of the table in transports.c. */
#pragma once

#include "libworker/core/tracer.h"
#include "proto/wire.h"

/* One chunk's gradient or value. */
struct parcel {
    float *floats;
    size_t count;
    const struct wire *wire;
    float *residual; /* of an int8 gradient */
};

/* Of the frame that is leaving a link, or arriving on it. */
struct payload {
    struct gather gather;
    uint8_t *encoded;     /* room for a frame, if the job's wire is not exact, */
    size_t encoded_bytes; /* and how much of it is dealt with */
    struct span span;
    void *lender; /* of the gather's memory, for the sender's own use */
};

struct link_transport {
    bool shares;        /* the shard is offered the arenas, and says whether it took them */
    size_t frame_bytes; /* the chunks of a frame may take this much, if the layout allows less */

    /* Where to dial. False if the shard cannot be reached in this way. */
    bool (*locate)(const struct remote *remote, struct address *address);

    void (*pack)(struct payload *payload, struct parcel gradient);

    /* Before the frame's payload has come, and after. */
    void (*expect)(struct payload *payload, struct parcel value);
    void (*unpack)(struct payload *payload, struct parcel value);
};

/* In the order in which they are tried. The last works on any connection, and with any shard. */
enum {
    LINK_SHARED_MEMORY,
    LINK_TCP,
    LINK_TRANSPORTS,
};

extern const struct link_transport link_transports[LINK_TRANSPORTS];
