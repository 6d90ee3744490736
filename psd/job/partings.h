/* Workers that hold a job's variables take them along when they leave. So shard 0 lets the
 * oldest, the last and one with the final state go only once one of them has uploaded its state,
 * and only then ends the job. */
#pragma once

#include "psd/job/roster.h"

struct partings {
    const struct roster *roster;

    struct parting *waiting;
    struct parting *uploader; /* one of them, or NULL */
    uint64_t asked_ms;
    struct point newest; /* that has been uploaded, or was refused */
    bool finished;       /* the last to leave said so */
};

/* After its worker has been removed. False when out of memory. */
bool partings_add(struct partings *partings, struct session *session, const Pb__Leave *leave,
                  bool was_oldest);

/* That worker has heard from every shard. */
void partings_note_uploaded(struct partings *partings, const struct session *session);
void partings_forget_session(struct partings *partings, const struct session *session);

/* Asks one to upload, if that is needed. Otherwise returns true, and sets `end` if the job is to
 * end there; partings_release() then lets them all go. */
bool partings_are_ready(struct partings *partings, struct point *end);
void partings_release(struct partings *partings);

/* As a generation stops. */
void partings_clear(struct partings *partings);
