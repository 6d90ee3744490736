#include "psd/lane/waits.h"

#include <string.h>

#include "proto/base/util.h"

void arrival_note(struct arrival *arrival, uint32_t worker, const char name[WORKER_NAME_BYTES],
                  uint64_t next_step, uint64_t at_ns, uint64_t own_ns)
{
    *arrival = (struct arrival){worker, .next_step = next_step, .at_ns = at_ns, .own_ns = own_ns};
    memcpy(arrival->name, name, sizeof arrival->name);
}

uint64_t delays_slower_ns(const struct arrival *last, const struct delays *waiter, uint64_t wait_ns)
{
    return min_u64(wait_ns, last->own_ns - min_u64(last->own_ns, waiter->own_ns));
}

Pb__Delays *delays_tell(struct delays *delays, struct arrival *last, Pb__Delays *room)
{
    pb__delays__init(room);
    room->held_ns = delays->held_ns;
    room->crossing_ns = delays->crossing_ns;
    room->alone_ns = delays->alone_ns;
    room->holding_ns = delays->holding_ns;
    if (delays->held_ns + delays->alone_ns > 0) {
        room->worker = last->worker;
        room->name = last->name;
    }
    delays->held_ns = delays->crossing_ns = delays->alone_ns = delays->holding_ns = 0;
    delays->due = false;
    return room;
}
