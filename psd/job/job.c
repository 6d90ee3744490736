#include "psd/job/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/job/hearing.h"
#include "psd/job/recovery.h"
#include "psd/job/report.h"
#include "psd/job/succession.h"
#include "psd/job/workers.h"

struct job {
    struct job_parts parts;
    struct job *home; /* itself, unless it is a ward */
    struct catalog catalog;
    uint64_t outline; /* of what the shard's set may act on */
    const struct job_hooks *hooks;
    void *owner;
    char name[MAX_JOB_NAME_BYTES + 1];
    struct log log;
    uint64_t quiet_until_ms; /* before the next reminder */
    bool closed;             /* for good */
};

static struct job *job_of(const struct session *session)
{
    return CONTAINER_OF(session->sessions, struct job, parts.sessions);
}

/* ---- After every event */

static void forget_ended_sessions(struct job_parts *parts)
{
    for (struct session *session = NULL; (session = sessions_take_ended(&parts->sessions));) {
        if (session->worker)
            workers_evict(parts, session->worker, NULL);
        if (parts->generation.seeder == session)
            generation_lose_source(&parts->generation);
        partings_forget_session(&parts->partings, session);
        uploads_forget_session(&parts->uploads, session);
        files_forget_session(&parts->files, session);
        fetches_forget_session(&parts->fetches, session);
        if (parts->barriers.newest.awaits_upload)
            lanes_wake(&parts->lanes); /* it may have been the uploader */
        free(session);
    }
}

/* A job that is stopped without its workers ends where its values are. */
static struct point last_point(const struct job_parts *parts)
{
    struct point point = roster_furthest_point(&parts->roster),
                 kept = uploads_part(&parts->uploads).point;
    return kept.job ? (struct point){point.job, point.generation, kept.step, kept.position} : point;
}

static bool is_busy(const struct job_parts *parts)
{
    return files_are_busy(&parts->files, &parts->snapshots);
}

/* Most events are a step's, and concern the set in nothing. */
static void stir_set(struct job *job)
{
    const struct job_parts *parts = &job->parts;
    const uint64_t facts[] = {parts->generation.phase,
                              parts->generation.stamp,
                              parts->generation.awaits_workers,
                              parts->sessions.seats,
                              parts->roster.count,
                              parts->roster.all_joins,
                              is_busy(parts),
                              parts->files.catalog->count,
                              parts->barriers.newest.open,
                              parts->move.stage,
                              parts->move.halt.job,
                              parts->feeds.groups[FEED_GUARD].failure.text[0] != '\0',
                              parts->feeds.groups[FEED_BUILD].failure.text[0] != '\0'};
    uint64_t outline = 0;
    for (size_t i = 0; i < COUNT_OF(facts); i++)
        outline = key_hash((int64_t)(outline + facts[i] + 1));
    if (outline != job->outline)
        parts->env.config->host->wake(parts->env.config->host);
    job->outline = outline;
}

static void settle_copies(struct job *job)
{
    struct job_parts *parts = &job->parts;
    uint64_t kept = parts->queue_copy.kept_changes;
    queue_copy_advance(&parts->queue_copy, parts->barriers.newest.barrier.serial);
    if (parts->queue_copy.kept_changes != kept)
        workers_send_answers(parts);
    if (parts->move.halting)
        move_advance(&parts->move, is_busy(parts) || parts->partings.waiting);
    stir_set(job);
}

static void settle(struct job *job)
{
    struct job_parts *parts = &job->parts;
    int status = 0;
    forget_ended_sessions(parts);
    if (job->closed)
        return;
    struct point end = {0};
    if (partings_are_ready(&parts->partings, &end)) {
        recovery_end(parts, end);
        partings_release(&parts->partings);
        schedule_advance(&parts->schedule);
    }
    if (!parts->partings.waiting && ending_must_end(&parts->ending))
        recovery_end(parts, last_point(parts));
    if (ending_lets_go(&parts->ending))
        recovery_free(parts, CLOSED_REASON);
    if (parts->env.route)
        settle_copies(job);
    if (ending_has_closed(&parts->ending, &status))
        job->hooks->closed(job->owner, job, status, parts->ending.stop_requested);
}

/* ---- Frames */

static void send_heartbeats(struct job *job)
{
    struct job_parts *parts = &job->parts;
    struct error wait = report_wait(parts);
    if (wait.text[0] && parts->env.clock->now_ms >= job->quiet_until_ms &&
        !parts->env.trouble->text[0]) {
        log_line(parts->env.log, ending_is_held_up(&parts->ending) ? LOG_WARNING : LOG_INFO,
                 "waiting for %s", wait.text);
        job->quiet_until_ms = parts->env.clock->now_ms + REMINDER_MS;
    }
    report_heartbeats(parts, wait.text, false);
}

static void hear_stop(struct job *job, struct session *session, const Pb__Stop *stop)
{
    struct job_parts *parts = &job->parts;
    if (!stop->alone)
        schedule_subscribe(&parts->schedule, session);
    if (parts->ending.stop_requested)
        return;
    log_info(parts->env.log, "%s asks to stop", session->name);
    ending_request_stop(&parts->ending, stop->alone);
    report_to_followers(parts);
    send_heartbeats(job); /* it may close before the next tick */
    if (parts->roster.queue)
        queue_stop(parts->roster.queue, parts->env.clock->now_ms);
}

static int dispatch(struct job *job, struct session *session, const struct frame *frame,
                    struct error *error)
{
    switch (frame->type) {
    case MESSAGE_JOBS:
        if (!job->hooks->list(job->owner, session->channel))
            session_end(session, false, "psd is out of memory");
        return 0;
    case MESSAGE_FOUND:
        return job->hooks->found(job->owner, frame, session->channel->peer, error);
    case MESSAGE_STOP:
        hear_stop(job, session, frame->header);
        return 0;
    default:
        return hearing_receive(&job->parts, session, frame, error);
    }
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct session *session = owner;
    struct job *job = job_of(session);
    /* Whoever asks without reading must not pile up answers. */
    if (!session->joined && frame->type != MESSAGE_HEARTBEAT &&
        channel_backlog_bytes(session->channel) > MAX_HEADER_BYTES)
        return FRAME_LATER;
    int result = dispatch(job, session, frame, error);
    if (result == 0)
        settle(job);
    return result;
}

static void on_drained(void *owner)
{
    struct session *session = owner;
    struct job_parts *parts = &job_of(session)->parts;
    channel_resume(session->channel);
    if (fetches_send_piece(&parts->fetches, session)) /* the job may have waited for that */
        lanes_wake(&parts->lanes);
}

static void on_lost(void *owner, enum loss loss, const char *reason)
{
    struct session *session = owner;
    struct job *job = job_of(session);
    if (!session->worker && loss != LOSS_BROKEN)
        job->hooks->dropped(job->owner, session->channel->peer, reason);
    session_end(session, false, NULL);
    /* One that follows a take-over is still in the job, and the others must not hear otherwise. */
    bool follows = loss == LOSS_REFUSED && strcmp(reason, MOVED_REASON) == 0;
    if (session->worker)
        workers_evict(&job->parts, session->worker, follows ? NULL : reason);
    settle(job);
}

/* ---- Connections */

static void send_route(struct session *session, const Pb__Charter *charter)
{
    Pb__Route route = PB__ROUTE__INIT;
    route.charter = (Pb__Charter *)charter;
    if (charter)
        session_send(session, &route.base);
}

void job_admit(struct job *job, struct channel *channel, const Pb__Open *open)
{
    static const struct channel_handler handler = {
        .receive = receive, .drained = on_drained, .lost = on_lost};
    const struct shard_config *config = job->parts.env.config;
    struct session *session =
        job->closed ? NULL : sessions_add(&job->parts.sessions, channel, open);
    if (!session) {
        channel_refuse(channel, false, job->closed ? EXIT_REASON : "psd is out of memory");
        return;
    }
    channel_adopt(channel, &handler, session);
    Pb__Welcome welcome = PB__WELCOME__INIT;
    Pb__Member self;
    job->hooks->introduce(job->owner, &welcome, &self);
    welcome.shard = job->parts.env.index;
    welcome.shards = job->parts.env.count;
    welcome.lanes = job->parts.env.lane_count;
    welcome.instance = config->instance;
    welcome.timeout_ms = config->timeout_ms;
    welcome.local_address = (char *)config->local_address;
    welcome.checkpoint_dir = config->disk ? (char *)config->disk->folder : "";
    welcome.named = config->disk && config->disk->named;
    session_send(session, &welcome.base);
    send_route(session, job->parts.env.route);
    if (job->parts.env.route)
        stir_set(job);
}

bool job_link(struct job *job, struct channel *channel, const Pb__Link *link)
{
    struct job_parts *parts = &job->parts;
    struct worker *worker =
        link->stamp == parts->generation.stamp ? roster_find(&parts->roster, link->worker) : NULL;
    bool again = parts->env.route && parts->env.route->copies > 1 && worker &&
                 !spec_has_calls(parts->generation.live->job.spec);
    if (!worker || (parts->env.route && link->part != parts->env.index) ||
        link->lane >= parts->lanes.count || (worker->linked_lanes >> link->lane & 1 && !again))
        return false;
    if (roster_link(&parts->roster, worker, link->lane, channel))
        channel_close(channel);
    else
        channel_refuse(channel, false, "psd is out of memory or descriptors");
    return true;
}

/* ---- Posts */

void job_follow(struct job *job, Pb__Charter *route)
{
    struct job_parts *parts = &job->parts;
    message_free(parts->env.route);
    parts->env.route = route;
    EACH_SESSION(session, &parts->sessions)
        send_route(session, route);
    if (parts->generation.phase == PB__PHASE__EMPTY) /* a plan may have been for other members */
        sessions_note_change(&parts->sessions);
    uint64_t copy = route->jobs[0]->parts[parts->env.index]->copy;
    if (feeds_guard(&parts->feeds) && parts->feeds.groups[FEED_GUARD].key != copy) {
        feeds_end(&parts->feeds, FEED_GUARD);
        workers_send_answers(parts);
    }
    if (!feeds_guard(&parts->feeds) && copy && parts->generation.phase == PB__PHASE__READY) {
        queue_copy_clear(&parts->queue_copy);
        feeds_open(&parts->feeds, FEED_GUARD, false);
    }
    bool halted = parts->move.halting;
    move_follow(&parts->move);
    move_advance(&parts->move, is_busy(parts));
    if (halted && !parts->move.halting)
        report_heartbeats(parts, "", false);
    settle(job);
}

void job_take_post(struct job *job, Pb__Charter *route, uint32_t part,
                   const struct heritage *heritage)
{
    struct job_env *env = &job->parts.env;
    const Pb__Placement *placement = route->jobs[0];
    env->index = part;
    env->count = (uint32_t)placement->n_parts;
    env->lane_count = placement->parts[part]->lanes;
    env->post = (struct post){route->set, placement->id, *env->self, part};
    env->route = route;
    if (heritage)
        recovery_inherit(&job->parts, heritage, &job->home->parts);
    env->route = NULL;
    job_follow(job, route);
}

void job_take_own_post(struct job *job)
{
    struct job_env *env = &job->parts.env;
    env->index = env->config->index;
    env->count = env->config->count;
    env->lane_count = env->config->lane_count;
}

bool job_leave_post(struct job *job, const Pb__Charter *route, const char *reason)
{
    struct job_parts *parts = &job->parts;
    if (parts->files.saves || parts->files.loading || parts->files.row_reads > 0)
        return false;
    report_refusals(parts);
    EACH_SESSION(session, &parts->sessions) {
        send_route(session, route);
        session_end(session, false, reason);
    }
    feeds_stop(&parts->feeds, false);
    roster_drop_queue(&parts->roster);
    workers_drop_all(parts, reason);
    forget_ended_sessions(parts); /* whose fetches may hold the tensors */
    recovery_free(parts, reason);
    message_free(parts->env.route);
    parts->env.route = NULL;
    parts->env.post = (struct post){0};
    parts->env.index = parts->env.count = 0;
    move_follow(&parts->move);
    return true;
}

void job_watch_home(struct job *job)
{
    if (job->parts.generation.phase != PB__PHASE__READY)
        return;
    succession_advance(&job->parts, &job->home->parts);
    move_advance(&job->parts.move, is_busy(&job->parts));
    settle(job);
}

void job_halt(struct job *job)
{
    struct job_parts *parts = &job->parts;
    if (parts->move.halting || parts->barriers.newest.open || is_busy(parts) || !job_can_move(job))
        return;
    move_halt_queue(&parts->move);
    report_heartbeats(parts, "", false);
    settle(job);
}

void job_note_halt(struct job *job, struct point halt)
{
    move_note_halt(&job->parts.move, halt);
    move_advance(&job->parts.move, is_busy(&job->parts));
    settle(job);
}

/* A rank never joins again. A state that only an upload in memory has would be left behind. */
bool job_can_move(const struct job *job)
{
    const struct job_parts *parts = &job->parts;
    const struct queue *queue = parts->roster.queue;
    struct part kept = uploads_part(&parts->uploads);
    bool filed = catalog_serving(parts->files.catalog, kept) && parts->env.route->copies > 1;
    return queue && parts->generation.phase == PB__PHASE__READY && !queue->over &&
           !queue->stopped && !parts->ending.closing.begun && !parts->partings.waiting &&
           !roster_awaits_return(&parts->roster) &&
           (queue->spec->n_variables > 0 || parts->sessions.seats == 0) &&
           (queue->rostered > 0 || !kept.count || filed);
}

void job_note_outage(struct job *job)
{
    job->parts.roster.open_since_ms = job->parts.env.clock->now_ms;
}

/* ---- Time */

static void check_silence(struct job *job, struct session *session, uint64_t awake_ms)
{
    uint32_t limit_ms = job->parts.env.config->timeout_ms;
    if (channel_count_silence(session->channel, awake_ms, false) < limit_ms)
        return;
    struct error reason;
    error_format(&reason, "it was silent for %g s", limit_ms / 1000.0);
    if (session->worker)
        workers_evict(&job->parts, session->worker, reason.text);
    else
        job->hooks->dropped(job->owner, session->channel->peer, reason.text);
    error_prepend(&reason, "psd dropped this client");
    session_end(session, false, reason.text);
}

void job_tick(struct job *job, uint64_t elapsed_ms, uint64_t awake_ms)
{
    struct job_parts *parts = &job->parts;
    EACH_SESSION(session, &parts->sessions)
        check_silence(job, session, awake_ms);
    lanes_tick(&parts->lanes, awake_ms);
    feeds_tick(&parts->feeds, awake_ms);
    if (parts->roster.queue)
        queue_advance(parts->roster.queue, parts->env.clock->now_ms);
    overdue_tick(&parts->overdue, awake_ms, workers_expel, parts);
    workers_break_deadlock(parts);
    chains_tick(&parts->chains);
    schedule_advance(&parts->schedule);
    custody_tick(&parts->custody);
    report_refusals(parts);
    watches_update(&parts->watches, elapsed_ms);
    send_heartbeats(job);
    ending_tick(&parts->ending, awake_ms);
    /* A new job that another shard has refused leaves nothing behind. */
    if (parts->generation.start.generation == 1 && !parts->generation.restored.job &&
        parts->sessions.seats == 0 &&
        parts->env.clock->now_ms - parts->generation.began_ms >= parts->env.config->timeout_ms)
        job_yield_memory(job, NULL);
    settle(job);
}

void job_pulse(struct job *job)
{
    report_heartbeats(&job->parts, "one of its threads to finish a pass over the model", true);
}

/* ---- Other events */

void job_poll(struct job *job)
{
    if (!lanes_take_wake(&job->parts.lanes))
        return;
    workers_poll(&job->parts);
    barriers_poll(&job->parts.barriers);
    feeds_poll(&job->parts.feeds);
    move_advance(&job->parts.move, is_busy(&job->parts) || job->parts.partings.waiting);
    settle(job);
}

void job_found(struct job *job, struct part part, const void *spec, size_t size)
{
    struct packed_spec unpacked;
    struct error ignored; /* whoever would resume from it is told */
    if (spec_unpack(&unpacked, spec, size, &ignored) == 0) {
        part.model = spec_fingerprint(unpacked.spec);
        part.upload = unpacked.spec->upload;
    }
    spec_free(&unpacked);
    catalog_add(job->parts.files.catalog, part, spec, size);
}

void job_forget(struct job *job, uint64_t id)
{
    catalog_forget_job(job->parts.files.catalog, id);
}

void job_saved(struct job *job, const char *failure)
{
    struct snapshot *snapshot = files_saved(&job->parts.files, failure);
    if (snapshot->tensors->part.initial) {
        snapshot_release(snapshot);
        recovery_saved_initial(&job->parts, failure);
    } else {
        barriers_saved(&job->parts.barriers, snapshot, failure);
    }
    if (job->parts.move.halt.job)
        lanes_wake(&job->parts.lanes);
    settle(job);
}

void job_loaded(struct job *job, struct tensors *tensors, const char *failure, bool lasting)
{
    struct job_parts *parts = &job->parts;
    struct session *loader = files_loaded(&parts->files, failure, lasting);
    if (parts->generation.pending.spec)
        recovery_loaded(parts, tensors, loader);
    else
        fetches_loaded(&parts->fetches, loader, tensors, failure);
    settle(job);
}

void job_read_rows(struct job *job, struct row_reading *reading, const char *failure, bool lasting)
{
    files_note_read(&job->parts.files, reading->part, failure, lasting);
    fetches_note_read(&job->parts.fetches, reading, failure);
    settle(job);
}

void job_terminate(struct job *job)
{
    ending_signal(&job->parts.ending);
    settle(job);
}

bool job_report(struct job *job, bool with_workers, struct byte_queue *out)
{
    return report_list(&job->parts, with_workers, out);
}

/* ---- Its life */

static bool is_active(const struct job_parts *parts)
{
    return parts->generation.phase != PB__PHASE__EMPTY || parts->sessions.seats > 0 ||
           is_busy(parts);
}

bool job_is_known(const struct job *job)
{
    const struct job_parts *parts = &job->parts;
    return is_active(parts) || parts->files.catalog->count > 0 || parts->generation.count > 0 ||
           parts->generation.ended[0].job;
}

enum job_use job_use(const struct job *job)
{
    if (is_active(&job->parts))
        return JOB_ACTIVE;
    if (job->parts.files.catalog->count > 0 || !TAILQ_EMPTY(&job->parts.sessions.open))
        return JOB_KEPT;
    return job_is_known(job) ? JOB_REMEMBERED : JOB_UNUSED;
}

void job_yield_memory(struct job *job, const uint64_t *unless_held)
{
    struct job_parts *parts = &job->parts;
    if (unless_held == &parts->generation.memory_bytes || parts->uploads.kept ||
        !generation_can_yield(&parts->generation, parts->sessions.seats > 0) || is_busy(parts))
        return;
    if (parts->generation.start.step == 0)
        custody_let_go(&parts->custody);
    recovery_free(parts, CLOSED_REASON);
}

void job_close(struct job *job, bool exits)
{
    struct job_parts *parts = &job->parts;
    const char *reason = exits ? EXIT_REASON : CLOSED_REASON;
    if (!exits)
        custody_let_go(&parts->custody);
    EACH_SESSION(session, &parts->sessions)
        session_end(session, false, reason);
    recovery_free(parts, reason);
    forget_ended_sessions(parts);
    ending_clear(&parts->ending);
    job->closed = exits;
}

static void log_with_name(void *context, int level, const char *line)
{
    const struct job *job = context;
    log_line(job->parts.env.config->log, (enum log_level)level, "[%s] %s", job->name, line);
}

struct job *job_create(const struct job_env *env, struct job *home, const struct job_hooks *hooks,
                       void *owner)
{
    struct job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    struct job_parts *p = &job->parts;
    const struct log *log = job_name_is_default(env->name) ? env->config->log : &job->log;
    *job = (struct job){
        .parts.env = *env,
        .parts.feeds = {.generation = &p->generation},
        .parts.queue_copy = {.roster = &p->roster, .feeds = &p->feeds},
        .parts.move = {.roster = &p->roster, .feeds = &p->feeds},
        .parts.lanes = {.env = &p->env},
        .parts.generation = {.env = &p->env, .lanes = &p->lanes},
        .parts.roster = {.env = &p->env, .generation = &p->generation},
        .parts.partings = {.roster = &p->roster},
        .parts.watches = {.roster = &p->roster},
        .parts.slices = {.roster = &p->roster},
        .parts.snapshots = {.generation = &p->generation},
        .parts.uploads = {.snapshots = &p->snapshots},
        .parts.chains = {.generation = &p->generation},
        .parts.files = {&p->env, &p->generation, &p->chains,
                        .catalog = home ? &home->catalog : &job->catalog},
        .parts.fetches = {.snapshots = &p->snapshots, .files = &p->files, .uploads = &p->uploads},
        .parts.barriers = {&p->env, &p->generation, &p->sessions, &p->snapshots, &p->files,
                           .fetches = &p->fetches},
        .parts.schedule = {.barriers = &p->barriers,
                           .roster = &p->roster,
                           .partings = &p->partings},
        .parts.custody = {.barriers = &p->barriers},
        .parts.ending = {&p->env, &p->roster, &p->barriers, &p->schedule, .custody = &p->custody},
        .parts.overdue = {.ending = &p->ending},
        .home = home ? home : job,
        .catalog = {.disk = env->config->disk,
                    .name = job->name,
                    .further = env->config->further_checkpoints},
        .hooks = hooks,
        .owner = owner,
        .log = {log_with_name, job, env->config->log->level},
    };
    snprintf(job->name, sizeof job->name, "%s", env->name);
    p->env.name = job->name;
    p->env.log = log;
    p->env.is_ward = home != NULL;
    sessions_init(&p->sessions, &p->env);
    return job;
}

void job_destroy(struct job *job)
{
    job_close(job, true);
    files_free(&job->parts.files);
    catalog_free(&job->catalog);
    message_free(job->parts.env.route);
    free(job);
}

const struct job_parts *job_parts(const struct job *job)
{
    return &job->parts;
}

const char *job_name(const struct job *job)
{
    return job->name;
}
