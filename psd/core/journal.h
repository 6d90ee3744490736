/* What each lane did and when, for the workers that write a timeline. A lane keeps its newest
 * slices in a ring of a fixed size, and only while such a worker is in the job. */
#ifndef PSD_CORE_JOURNAL_H
#define PSD_CORE_JOURNAL_H

#include <pthread.h>

#include "proto/lane_slice.h"
#include "proto/psd.pb-c.h"

#define JOURNAL_SLICES 16384

struct peer;
struct session;

/* Asking a busy lane would hold up the shard's thread, and tokens with it. So that thread reads the
 * ring itself, under the one lock that a lane ever takes. */
struct journal {
    pthread_mutex_t lock;
    uint64_t added;
    struct lane_slice slices[JOURNAL_SLICES];
};

/* Only while the lane has a journal. */
void journal_note_work(struct peer *peer, const Pb__Work *work, uint64_t begin_ns);

/* The lane's newest step has been waiting for this peer. */
void journal_note_wait(struct peer *peer);

/* Answers the Heartbeat, if it asks for Slices. */
void journal_answer(struct session *session, const Pb__Heartbeat *heartbeat);

/* The session is no longer attached. */
void journal_leave(struct session *session);

#endif
