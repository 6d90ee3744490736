/* The workers of a running job: attaching, the token queue's messages, leaving and eviction. */
#include "psd/job/shard_state.h"

struct session *workers_find(const struct shard *shard, uint32_t worker)
{
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->state == SESSION_ATTACHED && session->worker == worker)
            return session;
    }
    return NULL;
}

/* ---- Tokens */

struct roster_room {
    uint32_t workers[MAX_WORKERS];
    uint64_t first_steps[MAX_WORKERS];
};

static Pb__Roster list_roster(const struct queue *queue, struct roster_room *room)
{
    Pb__Roster roster = PB__ROSTER__INIT;
    roster.version = queue->roster_version;
    roster.workers = room->workers;
    roster.first_steps = room->first_steps;
    for (uint32_t i = 0; i < queue->member_count; i++) {
        if (queue->members[i]->first_step != NO_STEP) {
            roster.workers[roster.n_workers++] = queue->members[i]->id;
            roster.first_steps[roster.n_first_steps++] = queue->members[i]->first_step;
        }
    }
    return roster;
}

static void take_roster(struct shard *shard, const Pb__Roster *roster)
{
    if (roster->version > shard->job.roster_version) {
        shard->job.roster_version = roster->version;
        lanes_set_roster(shard, roster);
    }
}

void workers_send_news(struct session *session)
{
    struct shard *shard = session->shard;
    if (session->roster_sent < shard->queue.roster_version) {
        struct roster_room room;
        Pb__Roster roster = list_roster(&shard->queue, &room);
        roster.stamp = shard->job.stamp;
        take_roster(shard, &roster);
        channel_send(session->channel, &roster.base);
        session->roster_sent = roster.version;
    }
    snapshots_send_barrier(session);
}

static void on_opening(void *context)
{
    timing_opening(context);
    snapshots_at_opening(context);
}

static void on_token(void *context UNUSED, struct member *member, const Pb__Token *token)
{
    struct session *session = CONTAINER_OF(member, struct session, member);
    timing_token(session);
    workers_send_news(session);
    Pb__Delays delays;
    Pb__Token told = *token;
    told.delays = delays_of_session(session, &delays);
    channel_send(session->channel, &told.base);
}

static void on_last(void *context, struct member *member)
{
    struct session *session = CONTAINER_OF(member, struct session, member);
    Pb__Point point = point_message(shard_queue_point(context));
    Pb__Last last = PB__LAST__INIT;
    Pb__Delays delays;
    last.point = &point;
    last.delays = delays_of_session(session, &delays);
    timing_pause(context, true);
    workers_send_news(session);
    channel_send(session->channel, &last.base);
}

void workers_start_queue(struct shard *shard)
{
    static const struct queue_hooks hooks = {on_opening, on_token, on_last};
    queue_init(&shard->queue, shard->live->job.spec, shard->job.start.step,
               shard->job.start.position, &hooks, shard);
    shard->queue.stopped = shard->stop_requested;
}

/* ---- Coming */

static void attach(struct session *session, const Pb__Attach *attach)
{
    struct shard *shard = session->shard;
    uint32_t id = shard->config.index == 0 ? shard->job.last_worker_id + 1 : attach->worker;
    if (shard->phase != PB__PHASE__READY || attach->stamp != shard->job.stamp || id == 0 ||
        workers_find(shard, id) || shard->termination.begun) {
        session_drop(session, false, "the job changed meanwhile");
        return;
    }
    if (shard->worker_count == MAX_WORKERS) {
        session_drop(session, true, "the job has reached the limit of 4096 workers");
        return;
    }
    session->state = SESSION_ATTACHED;
    session->worker = shard->job.last_worker_id = id;
    session->observer = attach->observer;
    session->stores = attach->stores && !attach->observer;
    shard->job.custody.promised |= session->stores;
    shard->worker_count += !attach->observer;
    shard->had_workers |= !attach->observer;
    shard->changes += !attach->observer;
    shard->counts.joins += !attach->observer;
    lifecycle_release_lead(session);
    log_info(shard->log, "%s %u (%s) joined from %s", attach->observer ? "observer" : "worker", id,
             session->name, session->channel->peer);
    Pb__Attached attached = PB__ATTACHED__INIT;
    attached.worker = id;
    channel_send(session->channel, &attached.base);
}

static int enlist(struct session *session, const Pb__Enlist *enlist, struct error *error)
{
    struct shard *shard = session->shard;
    if (enlist->samples == 0 || enlist->samples > MAX_SAMPLES)
        return error_set(error, "it asked for batches of %" PRIu64 " samples", enlist->samples);
    if (enlist->quorum > shard_seats(shard)) {
        shard_describe_seats(shard, error);
        error_prepend(error, "the job waits for %u workers", enlist->quorum);
        workers_evict(session, error->text);
        session_drop(session, true, error->text);
        return 0;
    }
    session->enlisted = true;
    session->member = (struct member){
        .id = session->worker,
        .samples = enlist->samples,
        .quorum = enlist->quorum,
        .quorum_until_ms = enlist->patience_ms ? shard->now_ms + enlist->patience_ms : 0,
    };
    channel_send(session->channel, &((Pb__Enlisted)PB__ENLISTED__INIT).base);
    queue_add(&shard->queue, &session->member, shard->now_ms);
    return 0;
}

/* ---- Going */

static void detach(struct session *session, uint64_t used)
{
    struct shard *shard = session->shard;
    session->state = SESSION_LEFT;
    shard->worker_count -= !session->observer;
    if (!session->observer) {
        shard->job.left_in_order = used != NO_STEP;
        shard->job.left_ms = shard->now_ms;
    }
    shard->connection_count -= (uint32_t)__builtin_popcountll(session->linked_lanes);
    lanes_detach(session);
    slices_leave(session);
    shard->job.late += session->watch.late;
    shard->job.rejected += session->watch.rejected;
    shard->counts.late += session->watch.late;
    shard->counts.rejected += session->watch.rejected;
    if (session->enlisted && shard_runs(shard) && !shard->exited) {
        timing_catch_up(shard);
        if (shard->queue.rostered == (session->member.first_step != NO_STEP))
            timing_pause(shard, false);
        queue_remove(&shard->queue, &session->member, used, shard->now_ms);
        snapshots_tick(shard); /* a barrier may have waited for this worker's next step */
    }
    session->enlisted = false;
}

static void log_going(const struct session *session, enum log_level level, const char *how,
                      const char *reason)
{
    const struct shard *shard = session->shard;
    bool quiet = session->observer || shard->phase == PB__PHASE__ENDED;
    log_line(shard->log, quiet ? LOG_DEBUG : level, "worker %u (%s) %s%s; %u remain%s",
             session->worker, session->name, how, reason, shard->worker_count,
             shard->worker_count == 1 ? "s" : "");
}

static void count_eviction(const struct session *session)
{
    session->shard->job.evictions += !session->observer;
    session->shard->counts.evictions += !session->observer;
}

void workers_evict(struct session *session, const char *reason)
{
    struct shard *shard = session->shard;
    detach(session, NO_STEP);
    if (!reason)
        return;
    log_going(session, LOG_WARNING, "is evicted: ", reason);
    count_eviction(session);
    Pb__Evicted evicted = PB__EVICTED__INIT;
    evicted.worker = session->worker;
    for (struct session *other = shard->sessions; other; other = other->next) {
        if (other->state == SESSION_ATTACHED && shard->config.count > 1)
            channel_send(other->channel, &evicted.base);
    }
}

void workers_expel(struct session *session, const char *reason)
{
    struct error whole;
    error_format(&whole, "psd evicted this worker: %s", reason);
    session->expulsion = whole.text;
    report_to_followers(session->shard);
    workers_evict(session, reason);
    session_drop(session, false, whole.text);
}

static void hear_of_eviction(struct shard *shard, uint32_t worker)
{
    struct session *session = workers_find(shard, worker);
    if (!session)
        return;
    detach(session, NO_STEP);
    log_going(session, LOG_WARNING, "is evicted: ", "another shard lost it");
    count_eviction(session);
    session_drop(session, false, "another shard lost this worker");
}

static int leave(struct session *session, const Pb__Leave *leave, struct error *error)
{
    struct shard *shard = session->shard;
    if ((leave->used | leave->horizon | leave->position) >= MAX_COUNTER)
        return error_set(error, "it left at a step that does not exist");
    bool was_member = session->enlisted;
    detach(session, leave->used);
    log_going(session, LOG_INFO, leave->finished ? "has finished" : "has left", "");
    if (shard->phase == PB__PHASE__READY)
        point_raise(&shard->job.reached, leave->horizon, leave->position);
    custody_note_leave(session, leave->stored);
    if (was_member && leave->finished && shard->queue.member_count == 0)
        lifecycle_end(shard, shard_queue_point(shard));
    channel_send(session->channel, &((Pb__Left)PB__LEFT__INIT).base);
    return 0;
}

static int note_broken(struct session *session, const Pb__Broken *broken, struct error *error)
{
    const Pb__Job *spec = session->shard->live->job.spec;
    if (broken->variable > spec->n_variables)
        return error_set(error, "it told of a variable that does not exist");
    session->watch.rejected++;
    if (broken->variable)
        log_warning(session->shard->log,
                    "worker %u's gradient of '%s' in step %" PRIu64
                    " is not finite, and is dropped with the rest of that step",
                    session->worker, spec->variables[broken->variable - 1]->name, broken->step);
    else
        log_warning(session->shard->log, "worker %u drops its step %" PRIu64 " as not finite",
                    session->worker, broken->step);
    return 0;
}

static int receive_news(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    if (frame->type == MESSAGE_EVICTED) {
        hear_of_eviction(shard, ((const Pb__Evicted *)frame->header)->worker);
        return 0;
    }
    const Pb__Roster *roster = frame->header;
    if (roster->n_workers != roster->n_first_steps || shard->config.index == 0)
        return frame_unexpected(frame, error);
    if (session_carries_news(session) && roster->stamp == shard->job.stamp)
        take_roster(shard, roster);
    return 0;
}

int workers_receive(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    bool attached = session->state == SESSION_ATTACHED;
    if (frame->type == MESSAGE_ATTACH && session->state == SESSION_OPEN) {
        attach(session, frame->header);
        return 0;
    }
    if (frame->type == MESSAGE_ENLIST && attached && shard_has_queue(shard) && !session->enlisted &&
        !session->observer)
        return enlist(session, frame->header, error);
    if (frame->type == MESSAGE_ASK && session->enlisted) {
        const Pb__Ask *ask = frame->header;
        timing_ask(session);
        delays_note_ask(session, ask->own_ns);
        queue_ask(&shard->queue, &session->member, ask->flushed, shard->now_ms);
        return 0;
    }
    if (frame->type == MESSAGE_FLUSHED && session->enlisted) {
        if (session->member.asking) {
            delays_note_ask(session, 0);
            queue_ask(&shard->queue, &session->member, true, shard->now_ms);
        }
        return 0;
    }
    if (frame->type == MESSAGE_BROKEN && session->enlisted)
        return note_broken(session, frame->header, error);
    if (frame->type == MESSAGE_LEAVE && attached)
        return leave(session, frame->header, error);
    if (frame->type == MESSAGE_ROSTER ||
        (frame->type == MESSAGE_EVICTED && session->state >= SESSION_ATTACHED))
        return receive_news(session, frame, error);
    return frame_unexpected(frame, error);
}
