/* The shard as it is at one step, for checkpoints and exports: a copy, or where --max-memory leaves
 * no room for one or the job is over, the live tensors itself.
 *
 * Shard 0 names the step in a Barrier before it gives out that step's first token, and has one
 * Barrier open at a time. Whoever hears a Barrier carries it to the other shards, and whoever has
 * heard Saved from all of them tells them that it is Settled. */
#include <stdlib.h>

#include "psd/job/shard_state.h"

/* A Barrier that nobody settles gives way to the next after this many timeouts. */
#define BARRIER_PATIENCE 3

#define EARLIEST_MS 5000
#define EARLY_SHARES 10
#define EARLY_BYTES_PER_MS 1000 /* under 1% of a slow disk, and of a link to a file server */

/* Of the process, beside the job and its copies. */
#define BASE_BYTES (16 * MIB)
#define CONNECTION_BYTES (3 * MIB / 2)

/* ---- A snapshot */

struct snapshot *snapshot_of(struct shard *shard, struct tensors *tensors, enum snapshot_kind kind)
{
    struct snapshot *snapshot = tensors ? calloc(1, sizeof *snapshot) : NULL;
    if (!snapshot) {
        tensors_destroy(tensors);
        return NULL;
    }
    *snapshot = (struct snapshot){.shard = shard, .tensors = tensors, .kind = kind, .holders = 1};
    shard->copy_bytes += kind == SNAPSHOT_IN_PLACE ? 0 : tensors_bytes(tensors);
    shard->read_files += kind == SNAPSHOT_OF_FILE;
    return snapshot;
}

struct snapshot *snapshot_in_place(struct shard *shard, struct part part)
{
    return snapshot_of(shard, tensors_borrow(shard->live, part), SNAPSHOT_IN_PLACE);
}

void snapshot_seal(struct snapshot *snapshot)
{
    snapshot->sealed = true;
    snapshot->shard->seals++;
    lanes_seal(snapshot->shard);
}

void snapshot_release(struct snapshot *snapshot)
{
    if (!snapshot || --snapshot->holders > 0)
        return;
    struct shard *shard = snapshot->shard;
    shard->copy_bytes -= snapshot->kind == SNAPSHOT_IN_PLACE ? 0 : tensors_bytes(snapshot->tensors);
    shard->read_files -= snapshot->kind == SNAPSHOT_OF_FILE;
    shard->seals -= snapshot->sealed;
    if (snapshot->sealed)
        lanes_seal(shard);
    lanes_destroy_tensors(shard, snapshot->tensors);
    free(snapshot);
}

static bool has_room(const struct shard *shard, uint64_t bytes)
{
    uint64_t buffers = (uint64_t)shard->worker_count * shard->config.lane_count * CONNECTION_BYTES;
    return BASE_BYTES + shard->job_bytes + buffers + shard->copy_bytes + bytes <=
           shard->config.max_bytes;
}

static struct snapshot *make_snapshot(struct shard *shard, struct barrier barrier, bool with_state)
{
    const struct tensors *live = shard->live;
    struct part part = shard_part(shard, barrier.point);
    part.last = barrier.serial == OWN_SERIAL;
    part.ended = barrier.serial == FINAL_SERIAL;
    uint64_t bytes = tensors_bytes(live) / (with_state ? 1 : live->array_count);
    struct error ignored;
    struct tensors *copy =
        part.last || part.ended || !has_room(shard, bytes)
            ? NULL
            : tensors_create(part, live->job.bytes, live->job.size, UINT64_MAX, &ignored);
    if (copy && !with_state)
        tensors_drop_state(copy);
    return copy ? snapshot_of(shard, copy, SNAPSHOT_COPY) : snapshot_in_place(shard, part);
}

static void save(struct shard *shard, struct snapshot *snapshot)
{
    snapshot->next_saving = shard->saving;
    shard->saving = snapshot;
    shard->config.disk->save(shard->config.disk, snapshot->tensors);
}

bool snapshots_save_initial(struct shard *shard)
{
    struct part part = shard_part(shard, shard->job.start);
    part.initial = true;
    struct snapshot *snapshot = snapshot_in_place(shard, part);
    if (snapshot)
        save(shard, snapshot);
    return snapshot != NULL;
}

/* ---- Carrying out a barrier */

/* A job that ends where it was resumed has its last checkpoint already. A second copy would push
 * out the one before. Every shard sees this alike. */
static bool needs_file(const struct shard *shard, struct barrier barrier)
{
    struct point restored = shard->job.restored;
    bool stored = barrier.serial == FINAL_SERIAL && restored.job && restored.step > 0 &&
                  barrier.point.step == restored.step &&
                  barrier.point.position == restored.position;
    return barrier.persist && !stored;
}

void snapshots_send_saved(struct session *session)
{
    struct generation *job = &session->shard->job;
    if (!job->barrier_open || !job->barrier_done)
        return;
    struct barrier_room room;
    Pb__Saved saved = PB__SAVED__INIT;
    saved.barrier = barrier_message(job->barrier, &room);
    saved.failure = job->failure.text;
    channel_send(session->channel, &saved.base);
}

static void finish_barrier(struct shard *shard, struct barrier barrier, const char *failure)
{
    struct generation *job = &shard->job;
    if (barrier.persist) {
        error_format(&shard->checkpoint_failure, "%s", failure);
        shard->counts.checkpoints += !*failure;
        shard->counts.failed_checkpoints += *failure != '\0';
        shard->termination.saved |=
            shard->termination.begun &&
            (barrier.serial > shard->termination.old_serial || barrier.serial == FINAL_SERIAL);
    }
    if (barrier.persist && *failure)
        log_error(shard->log, "the checkpoint of step %" PRIu64 " failed, and older ones stay: %s",
                  barrier.point.step, failure);
    if (barrier.serial != job->barrier.serial || !point_equal(barrier.point, job->barrier.point))
        return;
    job->barrier_done = true;
    job->barrier_done_ms = shard->now_ms;
    error_format(&job->failure, "%s", failure);
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session_carries_news(session))
            snapshots_send_saved(session);
    }
}

void snapshots_poll(struct shard *shard)
{
    struct snapshot *snapshot = shard->job.snapshot;
    enum snapshot_state state = snapshot ? lanes_snapshot_state(shard) : SNAPSHOT_PENDING;
    if (state == SNAPSHOT_PENDING)
        return;
    shard->job.snapshot = NULL;
    if (snapshot->kind == SNAPSHOT_IN_PLACE)
        snapshot_seal(snapshot);
    lanes_barrier(shard, &(struct barrier){0}, NULL);
    const char *failure = state == SNAPSHOT_MISSED ? "the barrier came after its step" : "";
    if (!*failure && snapshot->barrier.persist && !shard->config.disk)
        failure = "this shard has --checkpoint-dir none";
    fetches_answer(shard, state == SNAPSHOT_WHOLE ? snapshot : NULL, failure);
    if (*failure || !needs_file(shard, snapshot->barrier)) {
        finish_barrier(shard, snapshot->barrier, failure);
        snapshot_release(snapshot);
    } else {
        save(shard, snapshot);
    }
}

void snapshots_saved(struct shard *shard, const struct tensors *tensors, const char *failure)
{
    struct snapshot **link = &shard->saving;
    while ((*link)->tensors != tensors)
        link = &(*link)->next_saving;
    struct snapshot *snapshot = *link;
    *link = snapshot->next_saving;
    struct part part = tensors->part;
    part.model = spec_fingerprint(tensors->job.spec);
    if (!failure) {
        catalog_add(&shard->catalog, part, tensors->job.bytes, tensors->job.size);
        if (!part.initial)
            log_info(shard->log, "wrote the checkpoint of step %" PRIu64, part.point.step);
    }
    if (!part.initial)
        finish_barrier(shard, snapshot->barrier, failure ? failure : "");
    else if (failure)
        log_error(shard->log, "the job starts without a checkpoint to return to: %s", failure);
    snapshot_release(snapshot);
    if (part.initial)
        lifecycle_saved_initial(shard);
}

void snapshots_cancel(struct shard *shard)
{
    if (shard->job.snapshot)
        lanes_barrier(shard, &(struct barrier){0}, NULL);
    snapshot_release(shard->job.snapshot);
    shard->job.snapshot = NULL;
    fetches_answer(shard, NULL, "the job has ended, or is being recovered");
}

void snapshots_begin(struct shard *shard, struct barrier barrier)
{
    struct generation *job = &shard->job;
    struct snapshot *replaced = job->snapshot;
    bool needed = needs_file(shard, barrier) || barrier.serial == FINAL_SERIAL ||
                  fetches_await_snapshot(shard);
    job->barrier = barrier;
    job->barrier_open = true;
    job->barrier_done = false;
    job->barrier_repeats =
        shard->saving || catalog_has(&shard->catalog, shard_part(shard, barrier.point));
    job->snapshot = needed ? make_snapshot(shard, barrier, needs_file(shard, barrier)) : NULL;
    lanes_barrier(shard, &barrier, job->snapshot ? job->snapshot->tensors : NULL);
    snapshot_release(replaced);
    if (job->snapshot) {
        job->snapshot->barrier = barrier;
        snapshots_poll(shard);
    } else {
        const char *failure = needed ? "psd is out of memory" : "";
        fetches_answer(shard, NULL, failure);
        finish_barrier(shard, barrier, failure);
    }
}

/* ---- Giving barriers, on shard 0 */

void snapshots_send_barrier(struct session *session)
{
    const struct generation *job = &session->shard->job;
    if (!job->barrier_open || session->barrier_sent >= job->barrier.serial ||
        job->barrier.serial == FINAL_SERIAL)
        return;
    struct barrier_room room;
    session->barrier_sent = job->barrier.serial;
    channel_send(session->channel, &barrier_message(job->barrier, &room)->base);
}

/* A rollback is to cost a young job at most a tenth of its time, as far as its size allows. */
static uint64_t checkpoint_interval_ms(const struct shard *shard)
{
    uint64_t usual_ms = shard->config.checkpoint_ms;
    if (!shard->config.checkpoints_early || spec_is_in_values(shard->live->job.spec))
        return usual_ms;
    uint64_t early_ms = max_u64((shard->now_ms - shard->job.began_ms) / EARLY_SHARES,
                                tensors_bytes(shard->live) / EARLY_BYTES_PER_MS);
    return min_u64(usual_ms, max_u64(early_ms, EARLIEST_MS));
}

static bool is_checkpoint_due(const struct shard *shard)
{
    const struct shard_config *config = &shard->config;
    uint64_t step = shard->queue.next_step, last = shard->job.checkpoint_step;
    if (!config->disk || step <= last)
        return false;
    return (config->checkpoint_steps &&
            step / config->checkpoint_steps > last / config->checkpoint_steps) ||
           (config->checkpoint_ms &&
            shard->now_ms - shard->job.checkpoint_ms >= checkpoint_interval_ms(shard));
}

static void barrier_if_due(struct shard *shard, struct point point)
{
    struct generation *job = &shard->job;
    bool due = is_checkpoint_due(shard);
    if (job->barrier_open || !(job->wanted || due) || shard->phase != PB__PHASE__READY ||
        job->barrier.serial == OWN_SERIAL)
        return;
    struct barrier barrier = {job->barrier.serial + 1, point, due || job->wanted_persist};
    job->urgent_ms = 0;
    job->wanted = job->wanted_persist = false;
    if (barrier.persist) {
        job->checkpoint_step = barrier.point.step;
        job->checkpoint_ms = shard->now_ms;
    }
    /* The Barrier goes out first: Saved may follow at once. */
    job->barrier = barrier;
    job->barrier_open = true;
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session_carries_news(session))
            workers_send_news(session);
    }
    snapshots_begin(shard, barrier);
}

void snapshots_at_opening(struct shard *shard)
{
    shard->job.opened = shard_queue_point(shard);
    barrier_if_due(shard, shard->job.opened);
}

void snapshots_tick(struct shard *shard)
{
    struct generation *job = &shard->job;
    if (!shard_has_queue(shard))
        return;
    if (job->barrier_open && job->barrier_done && shard->phase == PB__PHASE__READY &&
        shard->now_ms - job->barrier_done_ms >= (uint64_t)BARRIER_PATIENCE * shard->config.timeout_ms)
        job->barrier_open = false;
    /* With no step under way, or in async mode, there is no opening to wait for. */
    if (job->wanted && (shard->queue.rostered == 0 || shard->live->job.spec->async))
        barrier_if_due(shard, shard_queue_point(shard));
    /* That works as long as no chunk has closed it, as in a long round of local steps. */
    else if (job->urgent_ms && shard->now_ms >= job->urgent_ms)
        barrier_if_due(shard, job->opened);
}

void snapshots_want(struct shard *shard, bool persist, bool urgent)
{
    if (shard->config.index == 0) {
        if (urgent && !shard->job.urgent_ms)
            shard->job.urgent_ms = shard->now_ms + TERMINATION_MS / 2;
        shard->job.wanted = true;
        shard->job.wanted_persist |= persist;
        snapshots_tick(shard);
        return;
    }
    Pb__Want want = PB__WANT__INIT;
    want.persist = persist;
    want.urgent = urgent;
    shard_broadcast(shard, &want.base);
}

/* ---- News */

void snapshots_subscribe(struct session *session)
{
    struct shard *shard = session->shard;
    if (session->state != SESSION_OPEN || !shard_runs(shard))
        return;
    session->subscribed_stamp = shard->job.stamp;
    if (shard_has_queue(shard))
        workers_send_news(session);
    snapshots_send_saved(session);
}

static void receive_want(struct session *session, const Pb__Want *want)
{
    struct shard *shard = session->shard;
    if (want->persist)
        custody_retry(shard);
    snapshots_subscribe(session);
    /* A checkpoint that is bound to fail is tried only for a shard that has to exit. */
    if (shard->config.index == 0 && shard->phase == PB__PHASE__READY)
        snapshots_want(shard, want->persist && (shard->config.disk || session->worker),
                       want->urgent);
}

static void receive_barrier(struct session *session, struct barrier barrier)
{
    struct generation *job = &session->shard->job;
    if (barrier.serial > job->barrier.serial && barrier.serial != FINAL_SERIAL &&
        session->shard->config.index > 0) {
        snapshots_begin(session->shard, barrier);
    } else if (barrier.serial == job->barrier.serial) {
        snapshots_send_saved(session); /* its carrier may have come after that was sent */
    }
}

static void receive_settled(struct shard *shard, struct barrier barrier, const Pb__Settled *settled)
{
    bool whole = settled->whole, final = barrier.serial == FINAL_SERIAL;
    bool newest = barrier.serial == shard->job.barrier.serial;
    if (newest && (shard->job.barrier_done || !final)) /* or it is being tried again */
        shard->job.barrier_open = false;
    if (newest && final)
        custody_note_settled(shard, settled);
    if (barrier.persist && whole && newest)
        shard->job.whole_ns = shard->config.now_ns();
    bool written = needs_file(shard, barrier) && shard->config.disk;
    if (written && whole)
        catalog_confirm(&shard->catalog, barrier.point, final);
    else if (written && newest && !final && !shard->job.barrier_repeats)
        catalog_abandon(&shard->catalog, shard_part(shard, barrier.point));
    snapshots_tick(shard);
}

void snapshots_receive(struct session *session, const struct frame *frame)
{
    struct shard *shard = session->shard;
    if (frame->type == MESSAGE_WANT) {
        receive_want(session, frame->header);
        return;
    }
    const Pb__Settled *settled = frame->type == MESSAGE_SETTLED ? frame->header : NULL;
    struct barrier barrier = barrier_from(settled ? settled->barrier : frame->header);
    if (!session_carries_news(session) || barrier.point.job != shard->job.start.job ||
        barrier.point.generation != shard->job.start.generation)
        return;
    if (settled)
        receive_settled(shard, barrier, settled);
    else
        receive_barrier(session, barrier);
}
