/* The connections by which this part keeps replicas on other members: that of its copy, which
 * guards it, and those of the job's next placement. Each is dialled here, and then given to its
 * lane. One more to each replica stays here, and carries the token queue. */
#pragma once

#include <sys/queue.h>

#include "psd/job/generation.h"

struct feeds {
    const struct generation *generation;

    struct feed_group {
        uint64_t key; /* the copy's member or the next placement's id, or 0 while there is none */
        LIST_HEAD(, outlet) outlets;
        struct error failure;
    } groups[FEED_ROLES];

    uint64_t queues_sent, queues_kept;
};

/* To the replicas that the job's route names. With `synced`, the copy has the generation's first
 * values already. False when out of memory. */
bool feeds_open(struct feeds *feeds, enum feed_role role, bool synced);

/* The charter no longer names them, so nothing waits for them. */
void feeds_end(struct feeds *feeds, enum feed_role role);

/* As the generation stops, before its lanes do. With `over`, the copy is told that it can go. */
void feeds_stop(struct feeds *feeds, bool over);

void feeds_poll(struct feeds *feeds);
void feeds_tick(struct feeds *feeds, uint64_t awake_ms);

/* Whether the next placement has all that this part holds. With a step, as of that one. */
bool feeds_are_level(const struct feeds *feeds, const uint64_t *step);

/* False while the last is on its way, or the copy has not answered yet. */
bool feeds_can_send_queue(const struct feeds *feeds);
void feeds_send_queue(struct feeds *feeds, const Pb__Queue *queue);

/* A replica that has long held the job up, or nothing. */
void feeds_describe_wait(const struct feeds *feeds, uint64_t long_ms, struct error *text);

static inline bool feeds_guard(const struct feeds *feeds)
{
    return feeds->groups[FEED_GUARD].key != 0;
}
