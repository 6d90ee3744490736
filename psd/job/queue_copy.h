/* The token queue as its copy has it. No answer leaves the queue before the copy has the state that
 * gave it, so whoever takes over gives out no step or slice twice. */
#pragma once

#include "psd/job/feeds.h"
#include "psd/job/roster.h"

struct queue_copy {
    struct roster *roster;
    struct feeds *feeds;

    uint64_t sent_changes; /* 1 + the queue's, in the state that was sent last */
    uint64_t kept_changes; /* and in the one that the copy has */
};

/* Sends the queue's state if it has changed, and the copy is ready for another. */
void queue_copy_advance(struct queue_copy *copy, uint64_t barrier_serial);
void queue_copy_clear(struct queue_copy *copy);

/* Whether an answer may go that the queue gave after so many changes. */
static inline bool queue_copy_covers(const struct queue_copy *copy, uint64_t changes)
{
    return !feeds_guard(copy->feeds) || changes < copy->kept_changes;
}

/* Whether a Queue can be of a job. */
int queue_copy_check(const Pb__Queue *state, struct error *error);
