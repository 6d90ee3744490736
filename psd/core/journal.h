/* What each lane did and when, for the workers that write a timeline. A lane keeps its newest
 * slices in a ring of a fixed size, and only while such a worker is in the job. */
#ifndef PSD_CORE_JOURNAL_H
#define PSD_CORE_JOURNAL_H

#include <stdbool.h>

#include "proto/lane_slice.h"
#include "proto/psd.pb-c.h"

#define JOURNAL_SLICES 16384

struct peer;
struct session;

struct journal {
    struct lane_slice *slices; /* NULL while nobody reads them */
    uint64_t added;
    bool updated; /* the optimizer has run since the frame began */
};

/* Only while there are slices. */
void journal_note_work(struct peer *peer, const Pb__Work *work, uint64_t begin_ns);

/* The lane's newest step has been waiting for this peer. */
void journal_note_wait(struct peer *peer);

/* Answers the Heartbeat, if it asks for Slices. */
void journal_answer(struct session *session, const Pb__Heartbeat *heartbeat);

/* The session is no longer attached. */
void journal_leave(struct session *session);

#endif
