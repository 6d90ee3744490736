/* The charter of a set, as all who read one need it: who the members are, and which of them hold
 * each part of each job. psd/set/amend.h changes charters. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "proto/base/error.h"
#include "proto/channel.h"

/* One part of a job on one member. Zeros on a shard that serves as its --shard says. */
struct post {
    uint64_t set, placement, owner;
    uint32_t part;
};

static inline struct post post_from(const Pb__Post *post)
{
    return post ? (struct post){post->set, post->placement, post->owner, post->part}
                : (struct post){0};
}

static inline Pb__Post post_message(struct post post)
{
    Pb__Post message = PB__POST__INIT;
    message.set = post.set;
    message.placement = post.placement;
    message.owner = post.owner;
    message.part = post.part;
    return message;
}

static inline bool post_equal(struct post a, struct post b)
{
    return a.set == b.set && a.placement == b.placement && a.owner == b.owner && a.part == b.part;
}

/* Makes the first charter of those members. Whoever founds the same shards gets the same set. */
void charter_found(Pb__Charter *charter, uint32_t copies);

/* Checks a charter that came from `peer`, and returns a copy for message_free() whose addresses can
 * be dialled from here. `charter` may be NULL. */
Pb__Charter *charter_read(const Pb__Charter *charter, const char *peer, struct error *error);

/* The same for that of a Route, which has exactly one job. */
Pb__Charter *route_read(const struct frame *frame, const char *peer, struct error *error);

bool member_is_sound(const Pb__Member *member);

/* Each is NULL if there is none. */
Pb__Member *charter_member(const Pb__Charter *charter, uint64_t id);
Pb__Placement *charter_job(const Pb__Charter *charter, const char *name);

/* Replaces a string of a message that was unpacked. False when out of memory. */
bool message_set_text(char **field, const char *text);

/* How many of the job's parts have fewer copies than the set keeps. Vacant ones count. */
uint32_t placement_count_exposed(const Pb__Charter *charter, const Pb__Placement *placement);

/* Why a vacant part waits, and what the operator can do. */
void holders_describe_vacancy(const Pb__Holders *holders, struct error *text);

/* Whether some member that stays has no part of the job. It is not begun like that, since that
 * member may have files of its checkpoint. */
bool placement_is_outdated(const Pb__Charter *charter, const Pb__Placement *placement);
