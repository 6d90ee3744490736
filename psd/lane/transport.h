/* How tensors pass between a lane and one worker: in the payloads of frames, or through the
 * worker's arenas where those are mapped. The frames' headers are the same either way. */
#pragma once

#include "proto/channel.h"
#include "psd/lane/sum.h"

/* The lane's end of one data connection. */
struct port {
    const struct transport *transport;
    const struct holdings *holdings;
    struct channel *channel;
    struct inbox inbox;
    struct inbox widened; /* an int8 gradient as floats */
    struct gather gather; /* the payload of the frame that is being sent */
};

struct transport {
    bool mapped; /* its frames have no payloads */

    /* Finds a gradient of a Work frame. The earlier ones took `offset` bytes of the payload. */
    struct gradient (*gradient)(struct port *port, const struct holding *holding, size_t offset);

    /* A value goes out in two moves: as soon as it is due, while it is still in the cache, and when
     * a frame names it. Each returns the bytes that it moved. What the second adds to the gather is
     * read from where it lies. `reach` is how far the job has come. */
    size_t (*offer)(struct port *port, const struct holding *holding, bool exact,
                    struct point reach);
    size_t (*send)(struct port *port, struct view view);
};

/* Chooses the transport. Returns false when out of memory. Closing leaves the channel alone. */
bool port_open(struct port *port, struct channel *channel, const struct holdings *holdings,
               struct pool *pool);

/* For a worker that pushes nothing. False unless its arenas are mapped. It needs no closing. */
bool port_open_for_values(struct port *port, struct channel *channel,
                          const struct holdings *holdings);

void port_close(struct port *port);

/* What a gradient takes of a frame's payload. */
static inline size_t port_payload_bytes(const struct port *port, const struct holding *holding)
{
    return port->transport->mapped ? 0 : holding->wire->size_bytes(holding->chunk->count);
}
