#include <stdio.h>
#include <stdlib.h>

#include "psd/job/shard_state.h"

#define MAX_STRANGER_LINES 10 /* in a tick; a flood of strangers must not fill the disk */
#define SPARE_CONNECTIONS 2   /* for psctl, and for a refusal to be heard */

/* ---- Sessions */

static void free_session(struct session *session)
{
    struct shard *shard = session->shard;
    struct session **link = &shard->sessions;
    while (*link != session)
        link = &(*link)->next;
    *link = session->next;
    shard->connection_count--;
    shard->seats -= session->has_seat;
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

/* For a client that waits, and so tries again and again. */
static void log_seldom(struct session *session, const char *reason)
{
    struct shard *shard = session->shard;
    if (shard->now_ms < shard->refusals_quiet_until_ms)
        return;
    shard->refusals_quiet_until_ms = shard->now_ms + REMINDER_MS;
    log_stranger(session, reason);
}

static void lose_session(void *owner, enum loss loss, const char *reason)
{
    struct session *session = owner;
    struct shard *shard = session->shard;
    if (session->state == SESSION_ATTACHED)
        workers_evict(session, reason);
    else if (loss == LOSS_SECRET)
        log_seldom(session, reason);
    else if (loss != LOSS_BROKEN)
        log_stranger(session, reason);
    free_session(session);
    ending_settle(shard);
}

uint32_t shard_seats(const struct shard *shard)
{
    return (shard->config.max_connections - SPARE_CONNECTIONS) / (1 + shard->config.lane_count);
}

void shard_describe_seats(const struct shard *shard, struct error *text)
{
    uint32_t seats = shard_seats(shard);
    error_format(text,
                 "psd's limit of %" PRIu64 " open files leaves room for %u worker%s; raise its "
                 "ulimit -n, or lower its --threads",
                 shard->config.max_descriptors, seats, plural(seats));
}

/* A worker is let in only if its data connections will be. */
static void welcome(struct session *session, const Pb__Open *open)
{
    struct shard *shard = session->shard;
    const struct shard_config *config = &shard->config;
    if (open->is_worker && shard->seats >= shard_seats(shard)) {
        struct error reason;
        shard_describe_seats(shard, &reason);
        log_seldom(session, reason.text);
        session_drop(session, true, reason.text);
        return;
    }
    session->has_seat = open->is_worker;
    shard->seats += open->is_worker;
    session->state = SESSION_OPEN;
    snprintf(session->name, sizeof session->name, "%s", open->name);
    Pb__Welcome message = PB__WELCOME__INIT;
    message.shard = config->index;
    message.shards = config->count;
    message.lanes = config->lane_count;
    message.instance = config->instance;
    message.timeout_ms = config->timeout_ms;
    message.local_address = (char *)config->local_address;
    message.checkpoint_dir = config->disk ? (char *)config->disk->folder : "";
    message.named = config->disk && config->disk->named;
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

static void evict(struct session *asker, const Pb__Evict *evict)
{
    struct session *session = workers_find(asker->shard, evict->worker);
    struct error reason;
    error_format(&reason, "%s asks for that", asker->name);
    if (session)
        workers_expel(session, reason.text);
}

static int dispatch(struct session *session, const struct frame *frame, struct error *error)
{
    if ((session->state == SESSION_NEW) !=
        (frame->type == MESSAGE_OPEN || frame->type == MESSAGE_LINK))
        return frame_unexpected(frame, error);
    switch (frame->type) {
    case MESSAGE_HEARTBEAT:
        session->done |= ((const Pb__Heartbeat *)frame->header)->done;
        slices_answer(session, frame->header);
        return 0;
    case MESSAGE_OPEN:
        welcome(session, frame->header);
        return 0;
    case MESSAGE_LINK:
        link_to_lane(session, frame->header);
        return 0;
    case MESSAGE_STATUS:
        session->follows = ((const Pb__Status *)frame->header)->follows;
        report_status(session);
        return 0;
    case MESSAGE_STOP:
        ending_request_stop(session, frame->header);
        return 0;
    case MESSAGE_EVICT:
        evict(session, frame->header);
        return 0;
    case MESSAGE_STORED:
        custody_note_stored(session->shard, point_from(((const Pb__Stored *)frame->header)->point));
        return 0;
    case MESSAGE_FETCH:
        return fetches_receive(session, frame, error);
    case MESSAGE_CLAIM:
    case MESSAGE_RELEASE:
    case MESSAGE_QUERY:
    case MESSAGE_RESET:
    case MESSAGE_PIECE:
    case MESSAGE_END:
        return lifecycle_receive(session, frame, error);
    case MESSAGE_WANT:
    case MESSAGE_BARRIER:
    case MESSAGE_SETTLED:
        snapshots_receive(session, frame);
        return 0;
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
        ending_settle(shard);
    return result;
}

static void on_drained(void *owner)
{
    struct session *session = owner;
    channel_resume(session->channel);
    if (fetches_send_piece(session)) /* the shard may have waited for that */
        session->shard->config.host->wake(session->shard->config.host);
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
        log_stranger(oldest, "there are more connections than ulimit -n allows");
        session_drop(oldest, false, "psd has more connections than its ulimit -n allows");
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

struct tick {
    uint64_t awake_ms, limit_ms;
};

static void tick_lane(struct lane *lane, void *context)
{
    const struct tick *tick = context;
    lane_tick(lane, tick->awake_ms, tick->limit_ms);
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
    lanes_visit(shard, tick_lane,
                &(struct tick){awake_ms, data_timeout_ms(shard->config.timeout_ms)});
    if (shard_has_queue(shard))
        queue_advance(&shard->queue, now_ms);
    overdue_tick(shard, awake_ms);
    snapshots_tick(shard);
    custody_tick(shard);
    report_watch(shard, elapsed_ms);
    report_heartbeats(shard);
    ending_tick(shard, awake_ms);
    ending_settle(shard);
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
    ending_settle(shard);
}

void shard_saved(struct shard *shard, const struct tensors *tensors, const char *failure)
{
    snapshots_saved(shard, tensors, failure);
    ending_settle(shard);
}

void shard_loaded(struct shard *shard, struct tensors *tensors, const char *failure, bool lasting)
{
    struct session *loader = shard->loader;
    shard->loading = false;
    shard->loader = NULL;
    error_format(&shard->read_failure, "%s", failure && !lasting ? failure : "");
    if (failure && lasting) {
        log_error(shard->log, "%s; skipping this checkpoint", failure);
        catalog_forget(&shard->catalog, shard->loading_part);
    } else if (failure) {
        log_error(shard->log, "%s", failure);
    }
    if (shard->job.pending.spec)
        lifecycle_restored(shard, tensors, loader);
    else
        fetches_loaded(shard, loader, tensors, failure);
    ending_settle(shard);
}

void shard_found(void *shard, struct part part, const void *bytes, size_t size)
{
    struct packed_spec job;
    struct error ignored; /* whoever would resume from it is told */
    if (spec_unpack(&job, bytes, size, &ignored) == 0)
        part.model = spec_fingerprint(job.spec);
    spec_free(&job);
    catalog_add(&((struct shard *)shard)->catalog, part, bytes, size);
}

void shard_forget(struct shard *shard, uint64_t job)
{
    catalog_forget_job(&shard->catalog, job);
}

struct shard *shard_create(const struct shard_config *config, uint64_t now_ms)
{
    struct shard *shard = calloc(1, sizeof *shard);
    if (!shard)
        return NULL;
    shard->config = *config;
    shard->log = config->log;
    shard->now_ms = shard->born_ms = now_ms;
    shard->catalog.disk = config->disk;
    return shard;
}

void shard_destroy(struct shard *shard)
{
    shard->exited = true;
    lifecycle_free(shard);
    ending_drop_sessions(shard);
    while (shard->saving) {
        struct snapshot *snapshot = shard->saving;
        shard->saving = snapshot->next_saving;
        snapshot_release(snapshot);
    }
    catalog_free(&shard->catalog);
    free(shard);
}
