/* Where the workers hold a job's variables, a shard has only what one of them last uploaded. That
 * takes the place of the live tensors in every snapshot, and outlasts a recovery. */
#pragma once

#include "psd/job/sessions.h"
#include "psd/job/snapshots.h"

struct uploads {
    struct snapshots *snapshots;
    struct snapshot *kept; /* may be NULL */
    bool kept_at_parting;
    struct arrival *arrivals;
    struct error refusal;  /* of the latest, if it was refused, */
    uint64_t refused_step; /* and 1 + its step */
};

/* Contents, and the Pieces that follow. `ended` says that this was an upload's last frame. Unless
 * it was refused, the caller then has to release it as `arrived`, be it kept or not. */
int uploads_receive(struct uploads *uploads, struct session *session, const struct frame *frame,
                    bool *ended, struct snapshot **arrived, struct error *error);

void uploads_forget_session(struct uploads *uploads, const struct session *session);

/* Drops what is kept, unless the job that goes on from `next` has been there. */
void uploads_clear(struct uploads *uploads, struct point next);

/* Zeros if nothing is kept. */
static inline struct part uploads_part(const struct uploads *uploads)
{
    if (!uploads->kept)
        return (struct part){0};
    struct part part = uploads->kept->tensors->part;
    part.upload = uploads->kept->tensors->job.spec->upload;
    part.unfiled = true;
    return part;
}

static inline bool uploads_have(const struct uploads *uploads, struct point point)
{
    struct point kept = uploads_part(uploads).point;
    return kept.job && kept.job == point.job && kept.step == point.step;
}
