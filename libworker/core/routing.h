/* Where a worker's job is, once its shards have turned out to be members of a set. Any member
 * tells, so a worker that cannot reach an owner asks the others in turn. */
#pragma once

#include "libworker/core/config.h"
#include "proto/shard_set.h"

struct routing {
    const struct client_config *config;

    Pb__Charter *route;     /* NULL while it goes by the user's list */
    bool gone[MAX_MEMBERS]; /* the members that were not at their addresses, since that came */
};

/* Takes the route. Returns false, and frees it, if that is of another set, or older than the known
 * one and not `even_older`. */
bool routing_take(struct routing *routing, Pb__Charter *route, bool even_older);
void routing_free(struct routing *routing);

/* No member is at that address. Returns whether that goes for all, and the route is therefore gone.
 */
bool routing_note_gone(struct routing *routing, const char *address);

/* The address of somebody who may know where the job is. */
struct address routing_detour(const struct routing *routing, uint32_t turn, uint32_t part);

static inline const Pb__Placement *routing_placement(const struct routing *routing)
{
    return routing->route ? routing->route->jobs[0] : NULL;
}

/* Whether the remote stands for a part of the route's placement, or of none for an address of the
 * list.
 */
static inline bool routing_lists(const struct routing *routing, const struct remote *remote)
{
    return routing->route ? remote->post.set == routing->route->set &&
                                remote->post.placement == routing_placement(routing)->id
                          : remote->post.set == 0;
}

/* Of the copy of the remote's part, or NULL. */
const char *routing_copy_socket(const struct routing *routing, const struct remote *remote);
