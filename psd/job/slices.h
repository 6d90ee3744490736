/* Tells the workers that write a timeline what the lanes did. The lanes keep that only while such a
 * worker is in the job. */
#pragma once

#include "psd/job/roster.h"

struct slices {
    struct roster *roster;
    struct trace_ring *ring; /* NULL while it has no readers */
    uint32_t readers;
};

/* Answers the Heartbeat, if it asks for Slices. */
void slices_answer(struct slices *slices, struct session *session, const Pb__Heartbeat *heartbeat);

void slices_forget(struct slices *slices, const struct worker *worker);
