#include "libworker/core/routing.h"

#include <string.h>

void routing_free(struct routing *routing)
{
    message_free(routing->route);
    *routing = (struct routing){.config = routing->config};
}

bool routing_take(struct routing *routing, Pb__Charter *route, bool even_older)
{
    const Pb__Charter *known = routing->route;
    if (known && (known->set != route->set || (known->epoch > route->epoch && !even_older))) {
        message_free(route);
        return false;
    }
    routing_free(routing);
    routing->route = route;
    return true;
}

bool routing_note_gone(struct routing *routing, const char *address)
{
    const Pb__Charter *route = routing->route;
    bool all = route != NULL;
    for (size_t i = 0; route && i < route->n_members; i++) {
        routing->gone[i] |= strcmp(route->members[i]->address, address) == 0;
        all &= routing->gone[i];
    }
    if (all)
        routing_free(routing);
    return all;
}

/* A name in the user's list may lead to members that came since the route. */
struct address routing_detour(const struct routing *routing, uint32_t turn, uint32_t part)
{
    const Pb__Charter *route = routing->route;
    size_t at = turn % (route->n_members + routing->config->address_count);
    if (at >= route->n_members)
        return routing->config->addresses[at - route->n_members];
    struct address address;
    struct error ignored; /* charter_read() has checked it */
    address_parse(&address, route->members[(at + part) % route->n_members]->address, &ignored);
    return address;
}

const char *routing_copy_socket(const struct routing *routing, const struct remote *remote)
{
    if (!routing->route || !routing_lists(routing, remote))
        return NULL;
    const Pb__Member *copy =
        charter_member(routing->route, routing_placement(routing)->parts[remote->post.part]->copy);
    return copy ? copy->local_address : NULL;
}
