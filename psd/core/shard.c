#include <stdio.h>
#include <stdlib.h>

#include "psd/core/shard_state.h"

#define TERMINATION_MS 10000
#define MAX_STRANGER_LINES 10 /* in a tick; a flood of strangers must not fill the disk */

/* ---- The end of a job, and of the process */

static void drop_all_sessions(struct shard *shard)
{
    for (struct session *session = shard->sessions, *next = NULL; session; session = next) {
        next = session->next;
        session_drop(session, false, EXIT_REASON);
    }
}

static void leave_process(struct shard *shard, int status)
{
    shard->exited = true;
    drop_all_sessions(shard);
    shard->config.host->exit(shard->config.host, status);
}

static bool has_job_sessions(const struct shard *shard)
{
    for (const struct session *session = shard->sessions; session; session = session->next) {
        if (session->state >= SESSION_ATTACHED)
            return true;
    }
    return false;
}

static void begin_termination(struct shard *shard, int status)
{
    if (shard->termination.begun)
        return;
    shard->termination = (struct termination){
        .begun = true,
        .status = status,
        .deadline_ms = shard->now_ms + TERMINATION_MS,
        .old_serial = shard->job.order.serial,
    };
    if (shard->config.disk && shard->phase == PB__PHASE__READY && shard->worker_count > 0)
        snapshots_want(shard, true);
}

static bool gets_gradients(const struct shard *shard)
{
    const struct image *live = shard->live;
    for (uint32_t i = 0; i < live->chunk_count; i++) {
        if (live->layout.chunks[live->numbers[i]].kind != VARIABLE_FROZEN)
            return true;
    }
    return false;
}

/* A worker that vanished may have told other shards of more steps than this one. Their files then
 * need a partner, even where this shard has nothing new to save. */
static bool needs_last_file(const struct shard *shard, struct point point)
{
    const struct generation *job = &shard->job;
    if (job->evictions > 0 && (point.step == 0 || !gets_gradients(shard)))
        return true;
    bool unmoved = point.step == job->start.step && (point.step == 0 || job->restored.job);
    return !unmoved && !catalog_has(&shard->catalog, shard_part(shard, point));
}

/* With workers, the last checkpoint is an order like any other. Without them no value changes any
 * more, and each shard writes what it has unasked: see part_serves(). */
static bool is_ready_to_exit(struct shard *shard)
{
    struct termination *termination = &shard->termination;
    bool late = shard->now_ms >= termination->deadline_ms;
    if (!shard->config.disk || !shard_runs(shard))
        return !shard_is_busy(shard);
    bool settled = termination->saved && !shard->job.order_open;
    if (shard->worker_count > 0 && !late && !settled)
        return false;
    /* Workers who took their leave may not have carried the order. Lost ones saw a shard exit. */
    bool done = settled || (termination->saved && !shard->job.left_in_order);
    if (shard->phase == PB__PHASE__READY && shard->worker_count == 0 && !done &&
        !termination->tried_alone && !shard->job.snapshot && !shard_is_busy(shard)) {
        termination->tried_alone = true;
        struct point point = shard->job.reached;
        lanes_progress(shard, &point);
        if (needs_last_file(shard, point))
            snapshots_begin(shard, (struct order){OWN_SERIAL, point, true});
    }
    return !shard_is_busy(shard) && (late || !shard->job.snapshot);
}

/* Runs after every event. */
static void settle(struct shard *shard)
{
    if (shard->exited)
        return;
    if (shard->phase == PB__PHASE__ENDED && !shard->job.snapshot && !shard_is_busy(shard) &&
        !has_job_sessions(shard)) {
        int status = shard->checkpoint_failure.text[0] ? EXIT_FAILURE : EXIT_SUCCESS;
        lifecycle_free(shard);
        if (shard->config.exit_when_done || shard->stop_requested)
            begin_termination(shard, status);
        else if (!shard->termination.begun)
            log_info(shard->log, "waiting for the next job");
    }
    if (shard->stop_requested && shard->worker_count == 0 && shard->phase != PB__PHASE__ENDED)
        begin_termination(shard, EXIT_SUCCESS);
    if (shard->termination.begun && is_ready_to_exit(shard))
        leave_process(shard, shard->termination.status);
}

void shard_terminate(struct shard *shard)
{
    begin_termination(shard, EXIT_SUCCESS);
    settle(shard);
}

/* ---- Sessions */

static void free_session(struct session *session)
{
    struct shard *shard = session->shard;
    struct session **link = &shard->sessions;
    while (*link != session)
        link = &(*link)->next;
    *link = session->next;
    shard->connection_count--;
    lifecycle_release_lead(session);
    if (shard->job.seeder == session)
        shard->job.seeder = NULL;
    if (shard->loader == session)
        shard->loader = NULL;
    snapshot_release(session->fetch.source);
    free(session);
}

void session_drop(struct session *session, bool permanent, const char *reason)
{
    channel_refuse(session->channel, permanent, "%s", reason);
    if (session->state == SESSION_ATTACHED)
        workers_evict(session, NULL);
    free_session(session);
}

void shard_broadcast(struct shard *shard, const ProtobufCMessage *message)
{
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session_carries_news(session))
            channel_send(session->channel, message);
    }
}

static void log_stranger(struct session *session, const char *reason)
{
    struct shard *shard = session->shard;
    bool flooded = shard->strangers++ >= MAX_STRANGER_LINES;
    log_line(shard->log, flooded ? LOG_DEBUG : LOG_WARNING, "closed the connection from %s: %s",
             session->channel->peer, reason);
}

static void lose_session(void *owner, enum loss loss, const char *reason)
{
    struct session *session = owner;
    struct shard *shard = session->shard;
    if (session->state == SESSION_ATTACHED)
        workers_evict(session, reason);
    else if (loss != LOSS_BROKEN)
        log_stranger(session, reason);
    free_session(session);
    settle(shard);
}

static void welcome(struct session *session, const Pb__Open *open)
{
    const struct shard_config *config = &session->shard->config;
    session->state = SESSION_OPEN;
    snprintf(session->name, sizeof session->name, "%s", open->name);
    Pb__Welcome message = PB__WELCOME__INIT;
    message.shard = config->index;
    message.shards = config->count;
    message.lanes = config->lane_count;
    message.instance = config->instance;
    message.timeout_ms = config->timeout_ms;
    message.local_address = (char *)config->local_address;
    message.keeps_checkpoints = config->disk != NULL;
    channel_send(session->channel, &message.base);
}

/* The connection becomes a lane's, and its session ends. */
static void link_to_lane(struct session *session, const Pb__Link *link)
{
    struct shard *shard = session->shard;
    struct session *worker =
        link->stamp == shard->job.stamp ? workers_find(shard, link->worker) : NULL;
    if (!worker || link->lane >= shard->config.lane_count ||
        worker->linked_lanes >> link->lane & 1) {
        session_drop(session, false, "this worker is no longer part of the job");
    } else if (!lanes_attach(shard, link->lane, worker, session->channel)) {
        session_drop(session, false, "psd is out of memory or descriptors");
    } else {
        worker->linked_lanes |= (uint64_t)1 << link->lane;
        shard->connection_count++;
        channel_close(session->channel);
        free_session(session);
    }
}

static void request_stop(struct session *session)
{
    struct shard *shard = session->shard;
    log_info(shard->log, "%s asks to stop", session->name);
    shard->stop_requested = true;
    if (shard_has_queue(shard)) {
        shard->queue.stopped = true;
        queue_advance(&shard->queue, shard->now_ms);
    }
}

static int dispatch(struct session *session, const struct frame *frame, struct error *error)
{
    if ((session->state == SESSION_NEW) !=
        (frame->type == MESSAGE_OPEN || frame->type == MESSAGE_LINK))
        return frame_unexpected(frame, error);
    switch (frame->type) {
    case MESSAGE_HEARTBEAT:
        journal_answer(session, frame->header);
        return 0;
    case MESSAGE_OPEN:
        welcome(session, frame->header);
        return 0;
    case MESSAGE_LINK:
        link_to_lane(session, frame->header);
        return 0;
    case MESSAGE_STATUS:
        report_status(session);
        return 0;
    case MESSAGE_STOP:
        request_stop(session);
        return 0;
    case MESSAGE_CLAIM:
    case MESSAGE_RELEASE:
    case MESSAGE_QUERY:
    case MESSAGE_RESET:
    case MESSAGE_PIECE:
    case MESSAGE_END:
        return lifecycle_receive(session, frame, error);
    case MESSAGE_WANT:
    case MESSAGE_ORDER:
    case MESSAGE_SETTLED:
    case MESSAGE_FETCH:
        return snapshots_receive(session, frame, error);
    default:
        return workers_receive(session, frame, error);
    }
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct session *session = owner;
    struct shard *shard = session->shard;
    /* Whoever asks without reading must not pile up answers. */
    if (session->state == SESSION_OPEN && frame->type != MESSAGE_HEARTBEAT &&
        channel_backlog_bytes(session->channel) > MAX_HEADER_BYTES)
        return FRAME_LATER;
    int result = dispatch(session, frame, error); /* may end the session */
    if (result == 0)
        settle(shard);
    return result;
}

static void on_drained(void *owner)
{
    struct session *session = owner;
    channel_resume(session->channel);
    snapshots_send_piece(session);
}

static const struct channel_handler session_handler = {
    .receive = receive,
    .drained = on_drained,
    .lost = lose_session,
};

/* Strangers must not keep workers out, so the one that has been silent longest gives way. */
static bool make_room(struct shard *shard)
{
    struct session *oldest = NULL;
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->state == SESSION_NEW)
            oldest = session;
    }
    if (oldest) {
        log_stranger(oldest, "there are too many connections");
        session_drop(oldest, false, "psd has too many connections");
    }
    return oldest != NULL;
}

void shard_accept(struct shard *shard, struct channel *channel)
{
    bool full = shard->connection_count >= shard->config.max_connections && !make_room(shard);
    struct session *session = full || shard->exited ? NULL : calloc(1, sizeof *session);
    if (!session) {
        channel_refuse(channel, false, "psd has no room for more than its %u connections%s",
                       shard->connection_count, full ? "; raise its ulimit -n" : "");
        return;
    }
    session->shard = shard;
    session->channel = channel;
    session->next = shard->sessions;
    shard->sessions = session;
    shard->connection_count++;
    channel_start(channel, SIDE_SERVER, shard->config.secret, &session_handler, session);
}

/* ---- Time */

uint32_t shard_tick_ms(const struct shard *shard)
{
    return heartbeat_ms(shard->config.timeout_ms);
}

static void check_silence(struct session *session, uint64_t elapsed_ms)
{
    bool fresh = session->state == SESSION_NEW;
    uint64_t limit_ms = fresh ? HANDSHAKE_TIMEOUT_MS : session->shard->config.timeout_ms;
    session->silent_ms = session->channel->heard && !fresh ? 0 : session->silent_ms + elapsed_ms;
    session->channel->heard = false;
    if (session->silent_ms < limit_ms)
        return;
    struct error reason;
    error_format(&reason,
                 fresh ? "it did not finish its handshake in %g s" : "it was silent for %g s",
                 (double)limit_ms / 1000);
    if (session->state == SESSION_ATTACHED)
        workers_evict(session, reason.text);
    else
        log_stranger(session, reason.text);
    error_prepend(&reason, "psd dropped this client");
    session_drop(session, false, reason.text);
}

static void check_desertion(struct shard *shard, uint64_t elapsed_ms)
{
    bool deserted = shard->had_workers && shard->worker_count == 0 &&
                    shard->phase != PB__PHASE__EMPTY && shard->phase != PB__PHASE__ENDED;
    for (const struct session *session = shard->sessions; session; session = session->next)
        deserted &= session->state != SESSION_OPEN; /* a worker may be waiting for another shard */
    shard->job.deserted_ms = deserted ? shard->job.deserted_ms + elapsed_ms : 0;
    if (shard->config.exit_when_done && !shard->termination.begun &&
        shard->job.deserted_ms >= 2 * (uint64_t)shard->config.timeout_ms) {
        log_error(shard->log, "the job is unfinished, and no worker has come back in %g s",
                  2.0 * shard->config.timeout_ms / 1000);
        begin_termination(shard, EXIT_FAILURE);
    }
}

void shard_tick(struct shard *shard, uint64_t now_ms)
{
    uint64_t elapsed_ms = now_ms - shard->now_ms;
    shard->now_ms = now_ms;
    shard->strangers = 0;
    if (shard->exited)
        return;
    /* Time in which this process stood still is nobody else's silence. */
    uint64_t awake_ms = min_u64(elapsed_ms, 2 * (uint64_t)shard_tick_ms(shard));
    for (struct session *session = shard->sessions, *next = NULL; session; session = next) {
        next = session->next;
        check_silence(session, awake_ms);
    }
    if (shard_has_queue(shard))
        queue_advance(&shard->queue, now_ms);
    snapshots_tick(shard);
    report_watch(shard, elapsed_ms);
    report_heartbeats(shard);
    check_desertion(shard, awake_ms);
    settle(shard);
}

/* ---- Other events */

void shard_poll(struct shard *shard)
{
    struct error reason;
    for (uint32_t worker = 0; (worker = lanes_take_loss(shard, &reason));) {
        struct session *session = workers_find(shard, worker);
        if (session) {
            workers_evict(session, reason.text);
            error_prepend(&reason, "psd lost a data connection of this worker");
            session_drop(session, false, reason.text);
        }
    }
    snapshots_poll(shard);
    settle(shard);
}

void shard_saved(struct shard *shard, const struct image *image, const char *failure)
{
    snapshots_saved(shard, image, failure);
    settle(shard);
}

void shard_loaded(struct shard *shard, struct image *image, const char *failure)
{
    struct session *loader = shard->loader;
    shard->loading = false;
    shard->loader = NULL;
    if (failure) {
        log_error(shard->log, "%s; skipping this checkpoint", failure);
        catalog_forget(&shard->catalog, shard->loading_part);
    }
    if (shard->job.pending.spec)
        lifecycle_restored(shard, image, loader);
    else
        snapshots_loaded(loader, image, failure);
    settle(shard);
}

void shard_found(void *shard, struct part part, const void *job, size_t job_size)
{
    catalog_add(&((struct shard *)shard)->catalog, part, job, job_size);
}

struct shard *shard_create(const struct shard_config *config, uint64_t now_ms)
{
    struct shard *shard = calloc(1, sizeof *shard);
    if (!shard)
        return NULL;
    shard->config = *config;
    shard->log = config->log;
    shard->now_ms = now_ms;
    shard->catalog.disk = config->disk;
    return shard;
}

void shard_destroy(struct shard *shard)
{
    shard->exited = true;
    lifecycle_free(shard);
    drop_all_sessions(shard);
    while (shard->saving) {
        struct snapshot *snapshot = shard->saving;
        shard->saving = snapshot->next_saving;
        snapshot_release(snapshot);
    }
    catalog_free(&shard->catalog);
    free(shard);
}
