#include "libworker/core/transports.h"

#include "proto/int8.h"

/* ---- Shared memory: the shard reads and writes the arenas itself, so frames have no payload. */

/* Small enough that the shard answers for the first chunks while it works on the rest. */
#define SHARED_FRAME_BYTES (2 * MIB)

static bool locate_nearby(const struct remote *remote, struct address *address)
{
    struct error ignored;
    return address_parse(address, remote->local_address, &ignored) == 0 && address->local;
}

static void leave_in_place(struct payload *payload UNUSED, struct parcel parcel UNUSED)
{
}

/* ---- TCP: exact floats are sent from, and received into, the arenas. */

/* The very address that answered, since a name may have several. */
static bool locate_peer(const struct remote *remote, struct address *address)
{
    struct error ignored;
    if (address_parse(address, remote->channel->peer, &ignored) < 0)
        *address = remote->address;
    return true;
}

static void *next_encoded(struct payload *payload, struct parcel parcel)
{
    void *bytes = payload->encoded + payload->encoded_bytes;
    payload->encoded_bytes += parcel.wire->size_bytes(parcel.count);
    return bytes;
}

static void expect_bytes(struct payload *payload, struct parcel value)
{
    if (value.count > 0)
        gather_add(&payload->gather,
                   value.wire->exact ? value.floats : next_encoded(payload, value),
                   value.wire->size_bytes(value.count));
}

static void pack_bytes(struct payload *payload, struct parcel gradient)
{
    if (gradient.residual)
        int8_encode(payload->encoded + payload->encoded_bytes, gradient.floats, gradient.residual,
                    gradient.count);
    else if (!gradient.wire->exact)
        gradient.wire->encode(payload->encoded + payload->encoded_bytes, gradient.floats,
                              gradient.count);
    expect_bytes(payload, gradient);
}

static void unpack_bytes(struct payload *payload, struct parcel value)
{
    if (value.wire == &wires[WIRE_INT8]) /* it is a change */
        int8_add(value.floats, next_encoded(payload, value), 1, value.count);
    else if (!value.wire->exact)
        value.wire->decode(value.floats, next_encoded(payload, value), value.count);
}

const struct link_transport link_transports[LINK_TRANSPORTS] = {
    [LINK_SHARED_MEMORY] = {true, SHARED_FRAME_BYTES, locate_nearby, leave_in_place, leave_in_place,
                            leave_in_place},
    [LINK_TCP] = {false, 0, locate_peer, pack_bytes, expect_bytes, unpack_bytes},
};
