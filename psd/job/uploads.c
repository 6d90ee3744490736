#include "psd/job/uploads.h"

#include <stdlib.h>

#include "proto/piece.h"

struct arrival {
    struct arrival *next;
    struct session *session;
    struct snapshot *snapshot; /* NULL if it is refused, and only read to its end */
    struct point point;
    struct error refusal;
    uint32_t chunks, stored_chunks;
    bool parting;
};

static struct arrival **find(struct uploads *uploads, const struct session *session)
{
    struct arrival **link = &uploads->arrivals;
    while (*link && (*link)->session != session)
        link = &(*link)->next;
    return link;
}

void uploads_forget_session(struct uploads *uploads, const struct session *session)
{
    struct arrival **link = find(uploads, session), *arrival = *link;
    if (!arrival)
        return;
    *link = arrival->next;
    snapshot_release(arrival->snapshot);
    free(arrival);
}

static void drop_kept(struct uploads *uploads)
{
    snapshot_release(uploads->kept);
    uploads->kept = NULL;
}

void uploads_clear(struct uploads *uploads, struct point next)
{
    struct point kept = uploads_part(uploads).point;
    if (kept.job != next.job || kept.step > next.step)
        drop_kept(uploads);
    uploads->refused_step = 0;
    uploads->kept_at_parting = false;
}

/* The last upload gives way only if the two do not fit together. */
static struct snapshot *make_room(struct uploads *uploads, const struct frame *frame,
                                  struct arrival *arrival)
{
    const struct generation *generation = uploads->snapshots->generation;
    const struct budget *budget = generation->env->budget;
    struct part part = generation_part(generation, arrival->point);
    uint64_t free_bytes = budget->max_bytes - min_u64(budget->max_bytes, budget->job_bytes);
    uint64_t kept_bytes = uploads->kept ? uploads->kept->held_bytes : 0;
    struct tensors *tensors = tensors_create(part, frame->payload, frame->payload_size,
                                             free_bytes + kept_bytes, &arrival->refusal);
    if (!tensors)
        return NULL;
    if (spec_compare_model(tensors->job.spec, generation->live->job.spec, &arrival->refusal) < 0 ||
        tensors->chunk_count != arrival->chunks) {
        tensors_destroy(tensors);
        return NULL;
    }
    if (tensors_bytes(tensors) > free_bytes)
        drop_kept(uploads);
    return snapshot_of_upload(uploads->snapshots, tensors);
}

/* Two workers may upload one step at once, and shards get them in any order. All are to keep the
 * one with which shard 0 may end the job. */
static bool replaces(const struct uploads *uploads, const struct arrival *arrival)
{
    uint64_t step = uploads_part(uploads).point.step;
    return !uploads->kept || arrival->point.step > step ||
           (arrival->point.step == step && (arrival->parting || !uploads->kept_at_parting));
}

static void end(struct uploads *uploads, struct arrival *arrival)
{
    Pb__Uploaded answer = PB__UPLOADED__INIT;
    if (!arrival->snapshot) {
        uploads->refusal = arrival->refusal;
        uploads->refused_step = arrival->point.step + 1;
        answer.failure = uploads->refusal.text;
    } else if (replaces(uploads, arrival)) {
        drop_kept(uploads);
        uploads->kept = snapshot_hold(arrival->snapshot);
        uploads->kept_at_parting = arrival->parting;
    }
    session_send(arrival->session, &answer.base);
    uploads_forget_session(uploads, arrival->session);
}

int uploads_receive(struct uploads *uploads, struct session *session, const struct frame *frame,
                    bool *ended, struct snapshot **arrived, struct error *error)
{
    const struct generation *generation = uploads->snapshots->generation;
    struct arrival **link = find(uploads, session), *arrival = *link;
    if (!session->joined || !generation_runs(generation) ||
        !spec_is_held(generation->live->job.spec) ||
        (frame->type == MESSAGE_PIECE) != (arrival != NULL))
        return frame_unexpected(frame, error);
    if (!arrival) {
        const Pb__Contents *contents = frame->header;
        struct point point = point_from(contents->point);
        if (point.job != generation->start.job || !(arrival = *link = malloc(sizeof *arrival)))
            return error_set(error, "it uploaded the state of another job, or memory ran out");
        point.generation = generation->start.generation;
        *arrival = (struct arrival){.session = session,
                                    .point = point,
                                    .chunks = contents->chunks,
                                    .parting = contents->parting,
                                    .refusal = {"psd is out of memory"}};
        arrival->snapshot = make_room(uploads, frame, arrival);
    } else if (!arrival->snapshot) {
        arrival->stored_chunks++;
    } else if (piece_store(arrival->snapshot->tensors, arrival->stored_chunks++, frame, error) <
               0) {
        return -1;
    }
    if ((*ended = arrival->stored_chunks == arrival->chunks)) {
        *arrived = arrival->snapshot ? snapshot_hold(arrival->snapshot) : NULL;
        end(uploads, arrival);
    }
    return 0;
}
