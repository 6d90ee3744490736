/* The traffic of collectives: pieces out in Contribution frames, and Outcomes in. Over TCP a piece
 * goes from and to the caller's memory. Through shared memory it passes a slot at the end of the
 * gradients' arena, or the socket if none is free. */
#pragma once

#include "libworker/core/calls.h"

struct pieces {
    const struct client_config *config;
    struct calls *calls;

    struct piece_list *sent; /* by link */
    uint32_t last_ticket;
    uint64_t busy_slots; /* a bit each */
};

extern const struct link_traffic pieces_traffic;
