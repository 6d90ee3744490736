#include "psd/job/report.h"

#include <inttypes.h>
#include <stdlib.h>

#define LONG_WAIT_MS 2000
#define NAMED_WORKERS 3

/* ---- Waits */

static bool holds_up(const struct session *session)
{
    if (!session->worker && !session_leads(session))
        return false;
    return session->channel->silent_ms >= LONG_WAIT_MS ||
           (session->worker && session->worker->watch->awaited_ms >= LONG_WAIT_MS);
}

static void describe_holder(const struct job_parts *job, const struct session *session,
                            struct error *text)
{
    const struct worker *worker = session->worker;
    error_format(text, "%s%sworker %u (%s)", text->text, text->text[0] ? ", " : "",
                 worker ? worker->id : 0, session->name);
    if (!worker || session->channel->silent_ms >= LONG_WAIT_MS)
        error_format(text, "%s, silent for %" PRIu64 " s and evicted at %g s", text->text,
                     session->channel->silent_ms / 1000, job->env.config->timeout_ms / 1000.0);
    else
        error_format(text, "%s, alive but in step %" PRIu64 " for %" PRIu64 " s", text->text,
                     worker->watch->step, worker->watch->awaited_ms / 1000);
}

static uint32_t count_missing(const struct job_parts *job)
{
    return job->roster.queue ? queue_missing(job->roster.queue, job->env.clock->now_ms) : 0;
}

struct error report_wait(const struct job_parts *job)
{
    struct error text = {""};
    bool held_up = ending_is_held_up(&job->ending);
    uint32_t missing = count_missing(job), count = 0;
    if (held_up && job->generation.phase == PB__PHASE__ENDED)
        custody_describe(&job->custody, &text);
    else if (held_up)
        error_format(&text,
                     "its last checkpoint to succeed (%.400s). It tries again, and a signal to psd "
                     "discards the job",
                     job->barriers.checkpoint_failure.text);
    else if (job->snapshots.seals > 0 && job->generation.phase == PB__PHASE__READY)
        error_format(&text,
                     "a checkpoint or an export, since --max-memory leaves no room for a copy");
    else if (missing > 0)
        error_format(&text, "%u more worker%s to join (%u of %u)", missing, plural(missing),
                     job->roster.queue->member_count, job->roster.queue->member_count + missing);
    if (text.text[0])
        return text;
    EACH_SESSION(session, &job->sessions) {
        if (holds_up(session) && count++ < NAMED_WORKERS)
            describe_holder(job, session, &text);
    }
    if (count > NAMED_WORKERS)
        error_format(&text, "%s, and %u more", text.text, count - NAMED_WORKERS);
    return text;
}

void report_heartbeats(struct job_parts *job, const char *awaited, bool busy)
{
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    heartbeat.awaited = (char *)awaited;
    heartbeat.busy = busy;
    heartbeat.stopping = job->ending.stop_requested;
    heartbeat.unstored = !busy && ending_is_held_up(&job->ending);
    if (job->roster.queue) {
        heartbeat.step = job->roster.queue->next_step;
        heartbeat.position = job->roster.queue->position;
    }
    EACH_SESSION(session, &job->sessions)
        session_send(session, &heartbeat.base);
}

/* ---- Status */

/* `furthest` is queue_furthest(). */
static void describe_worker(const struct queue *queue, uint64_t furthest,
                            const struct worker *worker, Pb__WorkerReport *report)
{
    const struct watch *watch = worker->watch;
    struct channel *channel = worker->session->channel;
    pb__worker_report__init(report);
    report->id = worker->id;
    report->name = worker->session->name;
    report->address = channel ? channel->peer : "";
    report->expelled = worker->expulsion != NULL;
    report->observer = worker->observer;
    report->mapped = watch->mapped;
    if (worker->enlisted && worker->member.first_step != NO_STEP)
        report->lag = furthest - min_u64(furthest, queue_progress(queue, &worker->member));
    report->samples_per_second = watch->samples_per_second;
    report->awaited = watch->awaited;
    report->awaited_ms = watch->awaited_ms;
    report->silent_ms = channel ? channel->silent_ms : 0;
    report->late = watch->late;
    report->rejected = watch->rejected;
    report->gradient_bytes = watch->counts.traffic.gradient_bytes;
    report->value_bytes = watch->counts.traffic.value_bytes;
    report->samples = worker->member.issued_samples;
    report->steps = watch->counts.steps;
    report->waited_ns = watch->counts.waited_ns;
    report->timed_steps = watch->counts.timed_steps;
    report->step_ns = watch->counts.step_ns;
    report->probes = watch->counts.probes;
    report->stale_updates = watch->counts.stale_updates;
}

static void describe_job(const struct job_parts *job, Pb__ShardReport *report)
{
    const struct tensors *live = job->generation.live;
    report->name = (char *)job->env.name;
    report->phase = job->generation.phase;
    report->checkpoint_failure = (char *)job->barriers.checkpoint_failure.text;
    report->unstored = ending_is_held_up(&job->ending);
    report->stopping = job->ending.stop_requested;
    report->clock_ns = job->env.config->now_ns();
    report->worker_count = job->roster.trainers;
    report->memory_bytes = job->generation.memory_bytes;
    report->has_files = job->files.catalog.count > 0;
    if (!live)
        return;
    report->async = live->job.spec->async;
    report->steps = live->job.spec->steps;
    report->total_samples = live->job.spec->total_samples;
    report->variables = live->layout.variable_count;
    report->parameters = live->layout.parameters;
    report->value_bytes = live->elements * sizeof(float);
    report->late = job->watches.now.late;
    report->rejected = job->watches.now.rejected;
    report->evictions = job->roster.evictions;
    report->aggregate = live->job.spec->aggregate;
    report->checkpoint_ns = job->barriers.whole_ns;
    report->quorum_missing = count_missing(job);
}

static Pb__Totals count_totals(struct job_parts *job)
{
    struct traffic traffic = lanes_traffic(&job->lanes);
    Pb__Totals totals = PB__TOTALS__INIT;
    totals.gradient_bytes = traffic.gradient_bytes;
    totals.value_bytes = traffic.value_bytes;
    totals.generations = job->generation.count;
    totals.joins = job->roster.all_joins;
    totals.evictions = job->roster.all_evictions;
    totals.late = job->watches.all_late;
    totals.rejected = job->watches.all_rejected;
    totals.checkpoints = job->barriers.checkpoints;
    totals.failed_checkpoints = job->barriers.failed_checkpoints;
    totals.n_steps = STEP_BUCKETS;
    totals.steps = job->watches.steps;
    totals.step_ns = job->watches.step_ns;
    return totals;
}

static bool append(const ProtobufCMessage *message, struct byte_queue *out)
{
    if (!byte_queue_reserve(out, protobuf_c_message_get_packed_size(message) + 1))
        return false;
    out->end += protobuf_c_message_pack(message, out->bytes + out->end);
    return true;
}

/* Packed messages that follow each other read as one, with their lists joined. */
static bool write_report(struct job_parts *job, bool listed, bool with_workers,
                         struct byte_queue *out)
{
    const struct roster *roster = &job->roster;
    const struct queue *queue = roster->queue;
    if (with_workers)
        watches_update(&job->watches, 0);
    Pb__Totals totals = count_totals(job);
    Pb__Point point = point_message(roster_furthest_point(roster));
    if (job->generation.phase == PB__PHASE__READY && queue && queue->rostered > 0 &&
        !queue->spec->async)
        point.step--; /* the one that is under way */
    Pb__Point checkpoint = point_message(job->files.catalog.whole);
    Pb__ShardReport report = PB__SHARD_REPORT__INIT;
    report.point = &point;
    report.checkpoint = &checkpoint;
    report.totals = &totals;
    describe_job(job, &report);
    Pb__WorkerReport *workers = calloc(roster->count + 1, sizeof *workers);
    report.workers = calloc(roster->count + 1, sizeof(Pb__WorkerReport *));
    bool room = workers && report.workers;
    uint64_t furthest = queue ? queue_furthest(queue) : 0;
    for (uint32_t i = 0; room && i < roster->count; i++) {
        describe_worker(queue, furthest, roster->workers[i], &workers[i]);
        report.workers[i] = &workers[i];
        report.late += workers[i].late;
        report.rejected += workers[i].rejected;
        totals.late += workers[i].late;
        totals.rejected += workers[i].rejected;
    }
    report.n_workers = with_workers ? roster->count : 0;
    Pb__JobReports list = PB__JOB_REPORTS__INIT;
    list.n_jobs = 1;
    list.jobs = &(Pb__ShardReport *){&report};
    room = room && append(listed ? &list.base : &report.base, out);
    free(report.workers);
    free(workers);
    return room;
}

bool report_list(struct job_parts *job, bool with_workers, struct byte_queue *out)
{
    return write_report(job, true, with_workers, out);
}

static bool send_report(struct job_parts *job, struct session *session)
{
    struct byte_queue packed = {0};
    bool room = write_report(job, false, true, &packed);
    if (room)
        channel_send_copy(session->channel, &((Pb__Report)PB__REPORT__INIT).base, packed.bytes,
                          packed.end);
    free(packed.bytes);
    return room;
}

void report_status(struct job_parts *job, struct session *asker)
{
    if (!send_report(job, asker))
        session_end(asker, false, "psd is out of memory");
}

void report_to_followers(struct job_parts *job)
{
    EACH_SESSION(session, &job->sessions) {
        if (session->follows)
            send_report(job, session);
    }
}
