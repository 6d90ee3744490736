#include "psd/lane/transport.h"

#include <stdatomic.h>

/* ---- Payloads */

static struct gradient gradient_in_inbox(struct port *port, const struct holding *holding,
                                         size_t offset)
{
    struct term term = {.data = (uint8_t *)port->inbox.block + offset,
                        .bf16 = holding->wire == &wires[WIRE_BF16]};
    if (holding->wire != &wires[WIRE_INT8])
        return (struct gradient){.term = term, .inbox = &port->inbox};
    inbox_end_frame(&port->widened);
    holding->wire->decode(port->widened.block, term.data, holding->chunk->count);
    return (struct gradient){.term.data = port->widened.block, .inbox = &port->widened};
}

static size_t await_frame(struct port *port UNUSED, const struct holding *holding UNUSED,
                          bool exact UNUSED, struct point reach UNUSED)
{
    return 0;
}

static size_t lend_value(struct port *port, struct view view)
{
    if (view.size_bytes > 0)
        gather_add(&port->gather, view.bytes, view.size_bytes);
    return view.size_bytes;
}

static const struct transport payloads = {false, gradient_in_inbox, await_frame, lend_value};

/* ---- Arenas: that of values, and after it that of gradients */

/* The same bits on every transport need the rounding that the network would have done. */
static bool rounds(const Pb__Job *spec, const struct wire *wire)
{
    return spec->deterministic && !wire->exact;
}

static struct gradient gradient_in_arena(struct port *port, const struct holding *holding,
                                         size_t offset UNUSED)
{
    const uint8_t *arena = port->channel->shared + port->holdings->live->layout.arena_bytes;
    const float *gradient = (const float *)arena + holding->chunk->offset;
    if (!rounds(port->holdings->spec, holding->wire))
        return (struct gradient){.term.data = gradient};
    holding->wire->encode(port->inbox.block, gradient, holding->chunk->count);
    return gradient_in_inbox(port, holding, 0);
}

/* Lanes of several shards may do so at once. */
static void raise_shared(_Atomic uint64_t *number, uint64_t to)
{
    uint64_t seen = *number;
    while (seen < to && !atomic_compare_exchange_weak(number, &seen, to))
        continue;
}

static size_t write_value(struct port *port, const struct holding *holding, bool exact,
                          struct point reach)
{
    const struct chunk *chunk = holding->chunk;
    float *values = (float *)port->channel->shared;
    struct reach *shared = reach_of(values, port->holdings->live->layout.arena_bytes);
    raise_shared(&shared->horizon, reach.step);
    raise_shared(&shared->position, reach.position);
    const struct shown *shown = &holding->shown;
    if (exact || shown->wire->exact)
        port->holdings->kernels->publish(values + chunk->offset,
                                         exact ? holding->value : shown->whole, chunk->count);
    else
        shown->wire->decode(values + chunk->offset, shown->whole, chunk->count);
    return holding_bytes(holding);
}

static size_t only_name(struct port *port UNUSED, struct view view UNUSED)
{
    return 0;
}

static const struct transport arenas = {true, gradient_in_arena, write_value, only_name};

/* ---- Ports */

bool port_open_for_values(struct port *port, struct channel *channel,
                          const struct holdings *holdings)
{
    *port = (struct port){&arenas, holdings, .channel = channel};
    return channel->shared && channel->shared_size == 2 * holdings->live->layout.arena_bytes;
}

bool port_open(struct port *port, struct channel *channel, const struct holdings *holdings,
               struct pool *pool)
{
    bool widens = holdings->spec->wire == WIRE_INT8 && holdings->count > 0;
    /* Only the worker can round to int8, since it keeps what was rounded away. */
    bool mapped =
        port_open_for_values(port, channel, holdings) && !(widens && holdings->spec->deterministic);
    *port = (struct port){mapped ? &arenas : &payloads, holdings, .channel = channel};
    bool needs_block = !mapped || rounds(holdings->spec, &wires[holdings->spec->wire]);
    return !needs_block ||
           (inbox_open(&port->inbox, pool) && (!widens || inbox_open(&port->widened, pool)));
}

void port_close(struct port *port)
{
    inbox_close(&port->inbox);
    inbox_close(&port->widened);
}
