#include "psd/job/barriers.h"

#include <inttypes.h>

void barriers_cancel(struct barriers *barriers)
{
    snapshots_cancel(barriers->snapshots);
    fetches_answer(barriers->fetches, NULL, "the job has ended, or is being recovered");
    barriers->newest = (struct newest_barrier){0};
    barriers->whole_ns = 0;
}

void barriers_forget_failure(struct barriers *barriers)
{
    barriers->checkpoint_failure.text[0] = '\0';
}

void barriers_start(struct barriers *barriers)
{
    barriers->whole_ns = barriers->env->config->now_ns();
}

void barriers_abandon(struct barriers *barriers)
{
    barriers->newest.open = false;
}

void barriers_skip_to(struct barriers *barriers, uint64_t serial)
{
    if (serial <= barriers->newest.barrier.serial)
        return;
    barriers->newest.barrier.serial = serial;
    snapshots_begin(barriers->snapshots, (struct barrier){.serial = serial}, 0,
                    (struct row_wants){0});
}

void barriers_mark(struct barriers *barriers)
{
    barriers->marked_serial = barriers->newest.barrier.serial;
    barriers->tried_since_mark = false;
}

void barriers_rewind(struct barriers *barriers)
{
    barriers->newest.barrier.serial = barriers->marked_serial;
    barriers->newest.open = false;
}

/* A job that ends where it was resumed has its last checkpoint already. A second copy would push
 * out the one before. Every shard sees this alike. */
static bool needs_file(const struct barriers *barriers, struct barrier barrier)
{
    struct point restored = barriers->generation->restored;
    bool stored = barrier.serial == FINAL_SERIAL && restored.job && restored.step > 0 &&
                  barrier.point.step == restored.step &&
                  barrier.point.position == restored.position;
    return barrier.persist && !stored && barriers->generation->live->job.spec->n_variables > 0;
}

void barriers_send_saved(struct barriers *barriers, struct session *session)
{
    struct newest_barrier *newest = &barriers->newest;
    if (!newest->open || !newest->done)
        return;
    struct barrier_room room;
    Pb__Saved saved = PB__SAVED__INIT;
    saved.barrier = barrier_message(newest->barrier, &room);
    saved.failure = newest->failure.text;
    saved.upload = newest->upload;
    session_send(session, &saved.base);
}

static void finish(struct barriers *barriers, struct barrier barrier, const char *failure)
{
    struct newest_barrier *newest = &barriers->newest;
    if (barrier.persist) {
        error_format(&barriers->checkpoint_failure, "%s", failure);
        barriers->checkpoints += !*failure;
        barriers->failed_checkpoints += *failure != '\0';
        barriers->tried_since_mark |=
            (barrier.serial > barriers->marked_serial && !newest->unserved) ||
            barrier.serial == FINAL_SERIAL;
    }
    if (barrier.persist && *failure)
        log_error(barriers->env->log,
                  "the checkpoint of step %" PRIu64 " failed, and older ones stay: %s",
                  barrier.point.step, failure);
    if (barrier.serial != newest->barrier.serial ||
        !point_equal(barrier.point, newest->barrier.point))
        return;
    newest->done = true;
    newest->done_ms = barriers->env->clock->now_ms;
    error_format(&newest->failure, "%s", failure);
    EACH_SESSION(session, barriers->sessions) {
        if (session_carries(session, generation_news(barriers->generation)))
            barriers_send_saved(barriers, session);
    }
}

void barriers_saved(struct barriers *barriers, struct snapshot *snapshot, const char *failure)
{
    finish(barriers, snapshot->barrier, failure ? failure : "");
    snapshot_release(snapshot);
}

static void use_snapshot(struct barriers *barriers, struct snapshot *snapshot, bool missed)
{
    /* The owner that this part was taken over from may have deposited its file here. */
    bool filed = missed && barriers->env->route && snapshot->barrier.persist &&
                 catalog_has(barriers->files->catalog,
                             snapshots_part(barriers->generation, snapshot->barrier));
    const char *failure = !missed ? NULL
                          : barriers->env->is_ward
                              ? "a shard was lost before it had written its part"
                              : "the barrier came after its step";
    if (!failure && snapshot->barrier.persist && !barriers->env->config->disk)
        failure = "this shard has --checkpoint-dir none";
    fetches_answer(barriers->fetches, missed ? NULL : snapshot, failure ? failure : "");
    if (failure || !needs_file(barriers, snapshot->barrier))
        barriers_saved(barriers, snapshot, filed ? NULL : failure);
    else if (!files_save(barriers->files, snapshot))
        barriers_saved(barriers, snapshot, "psd is out of memory");
}

static void fail_upload(struct barriers *barriers, const char *failure)
{
    struct barrier barrier = barriers->newest.barrier;
    barriers->newest.awaits_upload = false;
    fetches_answer(barriers->fetches, NULL, failure);
    finish(barriers, barrier, needs_file(barriers, barrier) ? failure : "");
}

static void use_upload(struct barriers *barriers, struct snapshot *upload, struct part part)
{
    struct newest_barrier *newest = &barriers->newest;
    struct snapshot *snapshot = snapshot_upon(upload, part);
    if (!snapshot) {
        fail_upload(barriers, "psd is out of memory");
        return;
    }
    snapshot->barrier = newest->barrier;
    newest->awaits_upload = false;
    newest->upload = needs_file(barriers, newest->barrier) ? upload->tensors->job.spec->upload : 0;
    use_snapshot(barriers, snapshot, false);
}

/* A leaving worker's newer upload may have overtaken it. */
void barriers_offer(struct barriers *barriers, const struct session *session,
                    struct snapshot *upload)
{
    struct barrier barrier = barriers->newest.barrier;
    if (barriers->newest.awaits_upload && session->worker_id == barrier.uploader &&
        upload->tensors->part.point.step == barrier.point.step)
        use_upload(barriers, upload, snapshots_part(barriers->generation, barrier));
}

/* With no worker to ask, a barrier takes what is kept. An export does so even if that is older. */
static void look_for_upload(struct barriers *barriers)
{
    struct barrier barrier = barriers->newest.barrier;
    const struct uploads *uploads = barriers->fetches->uploads;
    bool refused = uploads->refused_step == barrier.point.step + 1;
    if (!refused && barrier.uploader && sessions_have_worker(barriers->sessions, barrier.uploader))
        return;
    if (uploads_have(uploads, barrier.point)) {
        use_upload(barriers, uploads->kept, snapshots_part(barriers->generation, barrier));
    } else if (uploads->kept && !barrier.persist && !refused) {
        use_upload(barriers, uploads->kept, uploads->kept->tensors->part);
    } else {
        barriers->newest.unserved = !refused;
        fail_upload(barriers,
                    refused ? uploads->refusal.text
                            : "the workers hold the job's values, and none has uploaded them");
    }
}

void barriers_poll(struct barriers *barriers)
{
    bool missed = false;
    struct snapshot *snapshot = snapshots_poll(barriers->snapshots, &missed);
    if (snapshot)
        use_snapshot(barriers, snapshot, missed);
    else if (barriers->newest.awaits_upload)
        look_for_upload(barriers);
}

void barriers_begin(struct barriers *barriers, struct barrier barrier)
{
    struct part part = generation_part(barriers->generation, barrier.point);
    uint32_t exports = fetches_count_waiting(barriers->fetches);
    bool filed = needs_file(barriers, barrier);
    unsigned arrays = filed ? MAX_TENSOR_ARRAYS : barrier.serial == FINAL_SERIAL || exports > 0;
    struct row_chain chain =
        chains_choose(barriers->files->chains, barriers->files->catalog->whole);
    barriers->newest.barrier = barrier;
    barriers->newest.open = true;
    barriers->newest.done = barriers->newest.unserved = false;
    barriers->newest.upload = 0;
    barriers->newest.repeats =
        barriers->files->saves || catalog_has(barriers->files->catalog, part);
    barriers->newest.awaits_upload = spec_is_held(barriers->generation->live->job.spec);
    if (!barriers->newest.awaits_upload)
        snapshots_begin(barriers->snapshots, barrier, arrays,
                        (struct row_wants){filed ? &chain : NULL, exports});
    if (barriers->snapshots->filling || barriers->newest.awaits_upload) {
        barriers_poll(barriers);
        return;
    }
    const char *failure = arrays ? "psd is out of memory" : "";
    fetches_answer(barriers->fetches, NULL, failure);
    finish(barriers, barrier, failure);
}

void barriers_receive(struct barriers *barriers, struct session *session, struct barrier barrier)
{
    uint64_t newest = barriers->newest.barrier.serial;
    if (barrier.serial > newest && barrier.serial != FINAL_SERIAL && barriers->env->index > 0)
        barriers_begin(barriers, barrier);
    else if (barrier.serial == newest)
        barriers_send_saved(barriers, session); /* its carrier may have come after that was sent */
}

void barriers_settle(struct barriers *barriers, struct barrier barrier, bool whole)
{
    struct catalog *catalog = barriers->files->catalog;
    bool final = barrier.serial == FINAL_SERIAL;
    bool newest = barrier.serial == barriers->newest.barrier.serial;
    if (newest && (barriers->newest.done || !final)) /* or it is being tried again */
        barriers->newest.open = false;
    if (barrier.persist && whole && newest)
        barriers->whole_ns = barriers->env->config->now_ns();
    bool written = needs_file(barriers, barrier) && barriers->env->config->disk;
    struct barrier last = barriers->newest.barrier;
    if (barrier.serial < last.serial && point_before(last.point, barrier.point))
        return; /* it has been overtaken, and must not push the newer one out */
    if (written && whole && newest)
        catalog_drop_overtaken(catalog, generation_part(barriers->generation, barrier.point));
    if (written && whole)
        catalog_confirm(catalog, barrier.point, final);
    else if (written && newest && !final && !barriers->newest.repeats)
        catalog_abandon(catalog, generation_part(barriers->generation, barrier.point));
}
