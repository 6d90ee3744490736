/* Makes a member hold what the charter says: a job for each part that it owns, and a replica for
 * each that it copies or is about to get. It looks only at the newest charter, so it may miss any.
 */
#pragma once

#include "psd/job/replica.h"
#include "psd/set/set.h"
#include "psd/shard/table.h"

/* The user fills the first group. */
struct posts {
    struct table *table;
    const struct set *set;

    LIST_HEAD(, replica) replicas;
    uint64_t epoch; /* that it last looked at */
    uint64_t take_overs, moves;
};

#define EACH_REPLICA(replica, posts)                                                               \
    for (struct replica * (replica) = LIST_FIRST(&(posts)->replicas); (replica);                   \
         (replica) = LIST_NEXT(replica, link))

void posts_advance(struct posts *posts);
void posts_free(struct posts *posts);

/* Whether the charter is newer than what the member holds. */
static inline bool posts_lag(const struct posts *posts)
{
    return set_awake(posts->set) && posts->set->charter->epoch != posts->epoch;
}

/* Tells the client where the job is, which the charter has placed. It is the client that closes,
 * so that the answer arrives whole. */
void posts_send_route(const struct posts *posts, struct channel *channel, Pb__Placement *placement);

/* Each takes over a connection whose first frame this was. */
void posts_accept_feed(struct posts *posts, struct channel *channel, const struct frame *frame);
void posts_accept_reader(struct posts *posts, struct channel *channel, const Pb__Link *link);
