/* Who is in which collective, by the workers' heartbeats, and so whom the others wait for. */
#pragma once

#include "psd/job/roster.h"

struct callers {
    const struct worker *stalled; /* the one whose call has stood still longest, or NULL */
    bool all_in_calls;
};

struct callers callers_survey(const struct roster *roster);

/* For how long a call has stood still for this worker, or 0. */
uint64_t callers_blame_ms(struct callers callers, const struct worker *worker);

/* The ranks that the oldest one's world has yet to see. */
uint32_t callers_missing(const struct roster *roster);

/* Returns a world whose ranks all wait, in calls that cannot meet, and says which; or 0. */
uint64_t callers_find_deadlock(const struct roster *roster, struct error *reason);
