/* Copies of the shard at one step, for checkpoints and exports.
 *
 * Shard 0 names the step in an Order before it gives out that step's first token, and has one Order
 * open at a time. Whoever hears an Order carries it to the other shards, and whoever has heard
 * Saved from all of them tells them that it is Settled. */
#include <stdlib.h>

#include "psd/core/shard_state.h"

/* An Order that nobody settles gives way to the next after this many timeouts. */
#define ORDER_PATIENCE 3

void snapshot_release(struct snapshot *snapshot)
{
    if (snapshot && --snapshot->holders == 0) {
        image_destroy(snapshot->image);
        free(snapshot);
    }
}

/* Takes the image, which may be NULL. */
static struct snapshot *snapshot_of(struct image *image)
{
    struct snapshot *snapshot = image ? calloc(1, sizeof *snapshot) : NULL;
    if (snapshot)
        *snapshot = (struct snapshot){.image = image, .holders = 1};
    else
        image_destroy(image);
    return snapshot;
}

/* ---- Fetches */

static void end_fetch(struct session *session, struct point point, const char *failure)
{
    Pb__Point where = point_message(point);
    Pb__Fetched fetched = PB__FETCHED__INIT;
    fetched.point = &where;
    fetched.failure = (char *)failure;
    channel_send(session->channel, &fetched.base);
    snapshot_release(session->fetch.source);
    session->fetch.source = NULL;
    session->fetch.wants_snapshot = false;
}

static void begin_fetch(struct session *session, struct snapshot *source, uint32_t array_count)
{
    source->holders++;
    session->fetch = (struct fetch){.source = source, .array_count = array_count};
    channel_wake(session->channel);
}

void snapshots_send_piece(struct session *session)
{
    struct fetch *fetch = &session->fetch;
    if (!fetch->source)
        return;
    const struct image *image = fetch->source->image;
    if (fetch->next_chunk < image->chunk_count)
        piece_send(image, fetch->next_chunk++, fetch->array_count, session->channel,
                   &fetch->gather);
    else
        end_fetch(session, image->part.point, "");
}

void snapshots_load(struct session *session, struct part wanted)
{
    struct shard *shard = session->shard;
    const struct part *file = catalog_serving(&shard->catalog, wanted);
    struct part part = file ? *file : wanted;
    shard->loading = true;
    shard->loading_part = part;
    shard->loader = session;
    shard->config.disk->load(shard->config.disk, part);
}

void snapshots_loaded(struct session *fetcher, struct image *image, const char *failure)
{
    struct snapshot *snapshot = snapshot_of(image);
    if (fetcher && snapshot)
        begin_fetch(fetcher, snapshot, snapshot->image->array_count);
    else if (fetcher)
        end_fetch(fetcher, (struct point){0}, failure ? failure : "psd is out of memory");
    snapshot_release(snapshot);
}

static int receive_fetch(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    const Pb__Fetch *fetch = frame->header;
    if (session->fetch.source || session->fetch.wants_snapshot || shard->loader == session)
        return frame_unexpected(frame, error);
    if (!fetch->part && shard->phase == PB__PHASE__READY)
        session->fetch.wants_snapshot = true;
    else if (!fetch->part)
        end_fetch(session, (struct point){0}, "it runs no job");
    else if (shard->loading || !catalog_serving(&shard->catalog, part_from(fetch->part)))
        end_fetch(session, (struct point){0}, "that file is gone, or another is being read");
    else
        snapshots_load(session, part_from(fetch->part));
    return 0;
}

/* ---- Carrying out an order */

/* A job that ends where it was resumed has its last checkpoint already. A second copy would push
 * out the one before. Every shard sees this alike. */
static bool needs_file(const struct shard *shard, struct order order)
{
    struct point restored = shard->job.restored;
    bool stored = order.serial == FINAL_SERIAL && restored.job && restored.step > 0 &&
                  order.point.step == restored.step && order.point.position == restored.position;
    return order.persist && !stored;
}

void snapshots_send_saved(struct session *session)
{
    struct generation *job = &session->shard->job;
    if (!job->order_open || !job->order_done)
        return;
    struct order_room room;
    Pb__Saved saved = PB__SAVED__INIT;
    saved.order = order_message(job->order, &room);
    saved.failure = job->failure.text;
    channel_send(session->channel, &saved.base);
}

static void finish_order(struct shard *shard, struct order order, const char *failure)
{
    struct generation *job = &shard->job;
    if (order.persist) {
        error_format(&shard->checkpoint_failure, "%s", failure);
        shard->counts.checkpoints += !*failure;
        shard->counts.failed_checkpoints += *failure != '\0';
        shard->termination.saved |=
            shard->termination.begun &&
            (order.serial > shard->termination.old_serial || order.serial == FINAL_SERIAL);
    }
    if (order.persist && *failure)
        log_error(shard->log, "the checkpoint of step %" PRIu64 " failed, and older ones stay: %s",
                  order.point.step, failure);
    if (order.serial != job->order.serial || !point_equal(order.point, job->order.point))
        return;
    job->order_done = true;
    job->order_done_ms = shard->now_ms;
    error_format(&job->failure, "%s", failure);
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session_carries_news(session))
            snapshots_send_saved(session);
    }
}

static void answer_fetchers(struct shard *shard, struct snapshot *snapshot, const char *failure)
{
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->fetch.wants_snapshot && snapshot)
            begin_fetch(session, snapshot, 1);
        else if (session->fetch.wants_snapshot)
            end_fetch(session, (struct point){0}, failure);
    }
}

void snapshots_poll(struct shard *shard)
{
    struct snapshot *snapshot = shard->job.snapshot;
    enum snapshot_state state = snapshot ? lanes_snapshot_state(shard) : SNAPSHOT_PENDING;
    if (state == SNAPSHOT_PENDING)
        return;
    shard->job.snapshot = NULL;
    const char *failure = state == SNAPSHOT_MISSED ? "the order came after its step" : "";
    if (!*failure && snapshot->order.persist && !shard->config.disk)
        failure = "this shard has no --checkpoint-dir";
    answer_fetchers(shard, state == SNAPSHOT_WHOLE ? snapshot : NULL, failure);
    if (*failure || !needs_file(shard, snapshot->order)) {
        finish_order(shard, snapshot->order, failure);
        snapshot_release(snapshot);
        return;
    }
    snapshot->next_saving = shard->saving;
    shard->saving = snapshot;
    shard->config.disk->save(shard->config.disk, snapshot->image);
}

void snapshots_saved(struct shard *shard, const struct image *image, const char *failure)
{
    struct snapshot **link = &shard->saving;
    while ((*link)->image != image)
        link = &(*link)->next_saving;
    struct snapshot *snapshot = *link;
    *link = snapshot->next_saving;
    if (!failure) {
        catalog_add(&shard->catalog, image->part, image->job.bytes, image->job.size);
        log_info(shard->log, "wrote the checkpoint of step %" PRIu64, image->part.point.step);
    }
    finish_order(shard, snapshot->order, failure ? failure : "");
    snapshot_release(snapshot);
}

void snapshots_cancel(struct shard *shard)
{
    if (shard->job.snapshot)
        lanes_order(shard, &(struct order){0}, NULL);
    snapshot_release(shard->job.snapshot);
    shard->job.snapshot = NULL;
    answer_fetchers(shard, NULL, "the job has ended, or is being recovered");
}

static bool anyone_fetches(const struct shard *shard)
{
    for (const struct session *session = shard->sessions; session; session = session->next) {
        if (session->fetch.wants_snapshot)
            return true;
    }
    return false;
}

void snapshots_begin(struct shard *shard, struct order order)
{
    struct generation *job = &shard->job;
    const struct job *spec = &shard->live->job;
    struct snapshot *replaced = job->snapshot;
    struct error error = {""};
    job->order = order;
    job->order_open = true;
    job->order_done = false;
    job->order_repeats =
        shard->saving || catalog_has(&shard->catalog, shard_part(shard, order.point));
    job->snapshot = NULL;
    if (needs_file(shard, order) || anyone_fetches(shard)) {
        error_format(&error, "psd is out of memory");
        struct part part = shard_part(shard, order.point);
        part.last = order.serial == OWN_SERIAL;
        job->snapshot =
            snapshot_of(image_create(part, spec->bytes, spec->size, UINT64_MAX, &error));
    }
    lanes_order(shard, &order, job->snapshot ? job->snapshot->image : NULL);
    snapshot_release(replaced);
    if (job->snapshot) {
        job->snapshot->order = order;
        snapshots_poll(shard);
    } else {
        answer_fetchers(shard, NULL, error.text);
        finish_order(shard, order, error.text);
    }
}

/* ---- Giving orders, on shard 0 */

void snapshots_send_order(struct session *session)
{
    const struct generation *job = &session->shard->job;
    if (!job->order_open || session->order_sent >= job->order.serial ||
        job->order.serial == FINAL_SERIAL)
        return;
    struct order_room room;
    session->order_sent = job->order.serial;
    channel_send(session->channel, &order_message(job->order, &room)->base);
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
            shard->now_ms - shard->job.checkpoint_ms >= config->checkpoint_ms);
}

void snapshots_at_opening(struct shard *shard)
{
    struct generation *job = &shard->job;
    bool due = is_checkpoint_due(shard);
    if (job->order_open || !(job->wanted || due) || shard->phase != PB__PHASE__READY)
        return;
    struct order order = {job->order.serial + 1, job->start, due || job->wanted_persist};
    order.point.step = shard->queue.next_step;
    order.point.position = shard->queue.position;
    job->wanted = job->wanted_persist = false;
    if (order.persist) {
        job->checkpoint_step = order.point.step;
        job->checkpoint_ms = shard->now_ms;
    }
    /* The Order goes out first: Saved may follow at once. */
    job->order = order;
    job->order_open = true;
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session_carries_news(session))
            workers_send_news(session);
    }
    snapshots_begin(shard, order);
}

void snapshots_tick(struct shard *shard)
{
    struct generation *job = &shard->job;
    if (!shard_has_queue(shard))
        return;
    if (job->order_open && job->order_done &&
        shard->now_ms - job->order_done_ms >= (uint64_t)ORDER_PATIENCE * shard->config.timeout_ms)
        job->order_open = false;
    /* With no step under way, or in async mode, there is no opening to wait for. */
    if (job->wanted && (shard->queue.rostered == 0 || shard->live->job.spec->async))
        snapshots_at_opening(shard);
}

void snapshots_want(struct shard *shard, bool persist)
{
    if (shard->config.index == 0) {
        shard->job.wanted = true;
        shard->job.wanted_persist |= persist;
        snapshots_tick(shard);
        return;
    }
    Pb__Want want = PB__WANT__INIT;
    want.persist = persist;
    shard_broadcast(shard, &want.base);
}

/* ---- News */

static void receive_want(struct session *session, const Pb__Want *want)
{
    struct shard *shard = session->shard;
    if (session->state == SESSION_OPEN && shard_runs(shard)) {
        session->subscribed_stamp = shard->job.stamp;
        if (shard_has_queue(shard))
            workers_send_news(session);
        snapshots_send_saved(session);
    }
    /* A checkpoint that is bound to fail is tried only for a shard that has to exit. */
    if (shard->config.index == 0 && shard->phase == PB__PHASE__READY)
        snapshots_want(shard, want->persist && (shard->config.disk || session->worker));
}

static void receive_order(struct session *session, struct order order)
{
    struct generation *job = &session->shard->job;
    if (order.serial > job->order.serial && order.serial != FINAL_SERIAL &&
        session->shard->config.index > 0) {
        snapshots_begin(session->shard, order);
    } else if (order.serial == job->order.serial) {
        snapshots_send_saved(session); /* its carrier may have come after that was sent */
    }
}

static void receive_settled(struct shard *shard, struct order order, bool whole)
{
    bool newest = order.serial == shard->job.order.serial;
    if (newest)
        shard->job.order_open = false;
    if (order.persist && whole && newest)
        shard->job.whole_ns = shard->config.now_ns();
    bool written = needs_file(shard, order) && shard->config.disk;
    if (written && whole)
        catalog_confirm(&shard->catalog, order.point);
    else if (written && newest && !shard->job.order_repeats)
        catalog_abandon(&shard->catalog, shard_part(shard, order.point));
    snapshots_tick(shard);
}

int snapshots_receive(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    if (frame->type == MESSAGE_FETCH)
        return receive_fetch(session, frame, error);
    if (frame->type == MESSAGE_WANT) {
        receive_want(session, frame->header);
        return 0;
    }
    const Pb__Settled *settled = frame->type == MESSAGE_SETTLED ? frame->header : NULL;
    struct order order = order_from(settled ? settled->order : frame->header);
    if (!session_carries_news(session) || order.point.job != shard->job.start.job ||
        order.point.generation != shard->job.start.generation)
        return 0;
    if (settled)
        receive_settled(shard, order, settled->whole);
    else
        receive_order(session, order);
    return 0;
}
