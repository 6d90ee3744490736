#include "psd/job/hearing.h"

#include "psd/job/recovery.h"
#include "psd/job/report.h"
#include "psd/job/succession.h"
#include "psd/job/workers.h"

static void hear_want(struct job_parts *parts, struct session *session, const Pb__Want *want)
{
    if (want->persist)
        custody_retry(&parts->custody);
    schedule_subscribe(&parts->schedule, session);
    /* A checkpoint that is bound to fail is tried only for a shard that has to exit. */
    if (parts->roster.queue && parts->generation.phase == PB__PHASE__READY)
        schedule_want(&parts->schedule,
                      want->persist && (parts->env.config->disk || session->joined), want->urgent);
}

static void hear_barrier(struct job_parts *parts, struct session *session,
                         const struct frame *frame)
{
    const Pb__Settled *settled = frame->type == MESSAGE_SETTLED ? frame->header : NULL;
    struct barrier barrier = barrier_from(settled ? settled->barrier : frame->header);
    struct point start = parts->generation.start;
    if (!session_carries(session, generation_news(&parts->generation)) ||
        parts->generation.awaits_workers || barrier.point.job != start.job ||
        barrier.point.generation != start.generation)
        return;
    if (!settled) {
        barriers_receive(&parts->barriers, session, barrier);
        return;
    }
    if (barrier.serial == FINAL_SERIAL && parts->barriers.newest.barrier.serial == FINAL_SERIAL)
        custody_note_settled(&parts->custody, settled);
    barriers_settle(&parts->barriers, barrier, settled->whole);
    schedule_advance(&parts->schedule);
}

static int hear_leave(struct job_parts *parts, struct session *session, const struct frame *frame,
                      struct error *error)
{
    bool answered = false, ends_job = false;
    if (workers_leave(parts, session, frame, &answered, &ends_job, error) < 0)
        return -1;
    if (ends_job)
        recovery_end(parts, roster_next_point(&parts->roster));
    if (answered)
        session_send(session, &((Pb__Left)PB__LEFT__INIT).base);
    return 0;
}

static int hear_upload(struct job_parts *parts, struct session *session, const struct frame *frame,
                       struct error *error)
{
    bool ended = false;
    struct snapshot *arrived = NULL;
    if (uploads_receive(&parts->uploads, session, frame, &ended, &arrived, error) < 0)
        return -1;
    if (arrived)
        barriers_offer(&parts->barriers, session, arrived);
    if (ended)
        barriers_poll(&parts->barriers);
    snapshot_release(arrived);
    return 0;
}

static int hear_attach(struct job_parts *parts, struct session *session, const struct frame *frame,
                       struct error *error)
{
    const Pb__Attach *attach = frame->header;
    if (workers_receive(parts, session, frame, error) < 0)
        return -1;
    return !session->worker || !attach->resumes ||
                   succession_note_resumer(parts, session->worker, attach)
               ? 0
               : error_set(error, "out of memory");
}

int hearing_receive(struct job_parts *parts, struct session *session, const struct frame *frame,
                    struct error *error)
{
    switch (frame->type) {
    case MESSAGE_HEARTBEAT:
        session_hear_heartbeat(session, frame->header);
        slices_answer(&parts->slices, session, frame->header);
        return 0;
    case MESSAGE_STATUS:
        session_hear_status(session, frame->header);
        report_status(parts, session);
        return 0;
    case MESSAGE_ATTACH:
        return hear_attach(parts, session, frame, error);
    case MESSAGE_END:
        recovery_end(parts, point_from(((const Pb__End *)frame->header)->point));
        return 0;
    case MESSAGE_STORED:
        custody_note_stored(&parts->custody, point_from(((const Pb__Stored *)frame->header)->point),
                            session->joined);
        return 0;
    case MESSAGE_WANT:
        hear_want(parts, session, frame->header);
        return 0;
    case MESSAGE_BARRIER:
    case MESSAGE_SETTLED:
        hear_barrier(parts, session, frame);
        return 0;
    case MESSAGE_FETCH:
        return fetches_receive(&parts->fetches, session, frame, error);
    case MESSAGE_MORE:
        fetches_hear_more(&parts->fetches, session);
        return 0;
    case MESSAGE_RECORDS:
    case MESSAGE_CLAIM:
    case MESSAGE_RELEASE:
    case MESSAGE_QUERY:
    case MESSAGE_RESET:
        return recovery_receive(parts, session, frame, error);
    case MESSAGE_CONTENTS:
        return hear_upload(parts, session, frame, error);
    case MESSAGE_PIECE:
        return (session->joined ? hear_upload : recovery_receive)(parts, session, frame, error);
    case MESSAGE_UPLOADED:
        partings_note_uploaded(&parts->partings, session);
        return 0;
    case MESSAGE_LEAVE:
        return hear_leave(parts, session, frame, error);
    default:
        return workers_receive(parts, session, frame, error);
    }
}
