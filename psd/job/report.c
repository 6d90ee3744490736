#include "psd/job/report.h"

#include "psd/job/callers.h"

#include <inttypes.h>
#include <stdlib.h>

#define LONG_WAIT_MS 2000
#define NAMED_WORKERS 3

/* ---- Waits */

/* Adds the session to those who hold up the job, if it has long done so. Whoever has the lead does
 * too, though it is no worker yet. */
static void name_holder(const struct job_parts *job, const struct session *session, uint32_t *count,
                        struct error *text)
{
    static const Pb__WorkerReport none;
    const Pb__WorkerReport *record = session->worker ? &session->worker->watch->record : &none;
    uint64_t silent_ms = record->id || session_leads(session) ? session->channel->silent_ms : 0;
    if (max_u64(silent_ms, record->awaited_ms) < LONG_WAIT_MS || ++*count > NAMED_WORKERS)
        return;
    error_append(text, "%s%s %u (%s), ", *count > 1 ? ", " : "", record->rank ? "rank" : "worker",
                 record->rank ? record->rank - 1 : record->id, session->name);
    if (silent_ms >= LONG_WAIT_MS)
        error_append(text, "silent for %" PRIu64 " s and evicted at %g s", silent_ms / 1000,
                     job->env.config->timeout_ms / 1000.0);
    else if (record->rank)
        error_append(text, "%s %s", record->in_call ? "which is in" : "whose last call was",
                     *record->call ? record->call : "none");
    else
        error_append(text, "alive but in step %" PRIu64 " for %" PRIu64 " s", record->awaited_step,
                     record->awaited_ms / 1000);
}

static uint32_t count_missing(const struct job_parts *job)
{
    if (!job->roster.queue)
        return 0;
    return queue_missing(job->roster.queue, job->env.clock->now_ms) + callers_missing(&job->roster);
}

struct error report_wait(const struct job_parts *job)
{
    struct error text = {""};
    bool held_up = ending_is_held_up(&job->ending);
    uint32_t missing = count_missing(job), count = 0;
    if (job->env.trouble->text[0])
        return *job->env.trouble;
    feeds_describe_wait(&job->feeds, LONG_WAIT_MS, &text);
    if (text.text[0])
        return text;
    if (job->generation.awaits_workers &&
        job->env.clock->now_ms - job->generation.began_ms >= LONG_WAIT_MS)
        error_format(&text, "the job's workers to follow the take-over");
    else if (held_up && job->generation.phase == PB__PHASE__ENDED)
        custody_describe(&job->custody, &text);
    else if (held_up)
        error_format(&text,
                     "its last checkpoint to succeed (%.400s). It tries again, and a signal to psd "
                     "discards the job",
                     job->barriers.checkpoint_failure.text);
    else if (job->snapshots.seals > 0 && job->generation.phase == PB__PHASE__READY)
        error_format(&text, "a checkpoint or an export, which reads the live values");
    else if (job->partings.uploader)
        error_format(&text, "a worker that is leaving to upload the job's state");
    else if (missing > 0)
        error_format(&text, "%u more worker%s to join (%u of %u)", missing, plural(missing),
                     job->roster.queue->member_count, job->roster.queue->member_count + missing);
    if (text.text[0])
        return text;
    EACH_SESSION(session, &job->sessions)
        name_holder(job, session, &count, &text);
    if (count > NAMED_WORKERS)
        error_append(&text, ", and %u more", count - NAMED_WORKERS);
    return text;
}

void report_heartbeats(struct job_parts *job, const char *awaited, bool busy)
{
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    heartbeat.awaited = (char *)awaited;
    heartbeat.busy = busy;
    heartbeat.full = job->generation.warned_of_refusals;
    heartbeat.halting = job->move.halting;
    heartbeat.stopping = job->ending.stop_requested;
    heartbeat.unstored = !busy && ending_is_held_up(&job->ending);
    if (job->roster.queue) {
        heartbeat.step = job->roster.queue->next_step;
        heartbeat.position = job->roster.queue->position;
    }
    EACH_SESSION(session, &job->sessions)
        session_send(session, &heartbeat.base);
}

void report_refusals(struct job_parts *job)
{
    if (job->generation.warned_of_refusals || !generation_has_refused(&job->generation))
        return;
    job->generation.warned_of_refusals = true;
    log_warning(job->env.log, "this shard is full: it refuses new rows, which psctl status counts, "
                              "and keeps all others. " FULL_ADVICE);
    report_heartbeats(job, report_wait(job).text, false);
}

/* ---- Status */

static void describe_job(const struct job_parts *job, Pb__ShardReport *report)
{
    const struct tensors *live = job->generation.live;
    report->name = (char *)job->env.name;
    report->phase = job->generation.phase;
    report->part = job->env.index;
    report->parts = job->env.count;
    report->taken_over = job->env.is_ward;
    report->checkpoint_failure = (char *)job->barriers.checkpoint_failure.text;
    report->unstored = ending_is_held_up(&job->ending);
    report->stopping = job->ending.stop_requested;
    report->clock_ns = job->env.config->now_ns();
    report->worker_count = job->roster.trainers;
    struct table_counts rows = generation_count_rows(&job->generation);
    report->memory_bytes = job->generation.memory_bytes + rows.memory_bytes;
    report->rows = rows.rows;
    report->has_files = job->files.catalog->count > 0;
    if (!live)
        return;
    report->async = live->job.spec->async;
    report->steps = live->job.spec->steps;
    report->total_samples = live->job.spec->total_samples;
    report->variables = generation_variables(live);
    report->parameters = live->layout.parameters;
    const struct snapshot *kept = job->uploads.kept;
    report->memory_bytes += kept ? kept->held_bytes : 0;
    report->value_bytes = generation_value_bytes(kept ? kept->tensors : live);
    report->late = report->totals->late - job->watches.earlier.late;
    report->rejected = report->totals->rejected - job->watches.earlier.rejected;
    report->evictions = job->roster.evictions;
    report->aggregate = live->job.spec->aggregate;
    report->checkpoint_ns = job->barriers.whole_ns;
    report->quorum_missing = count_missing(job);
}

static Pb__Totals count_totals(struct job_parts *job)
{
    Pb__WorkerReport sum = watches_sum(&job->watches);
    Pb__Totals totals = PB__TOTALS__INIT;
    totals.gradient_bytes = sum.gradient_bytes;
    totals.value_bytes = sum.value_bytes;
    totals.generations = job->generation.count;
    totals.joins = job->roster.all_joins;
    totals.evictions = job->roster.all_evictions;
    totals.late = sum.late;
    totals.rejected = sum.rejected;
    totals.checkpoints = job->barriers.checkpoints;
    totals.failed_checkpoints = job->barriers.failed_checkpoints;
    totals.n_steps = STEP_BUCKETS;
    totals.steps = job->watches.steps;
    totals.step_ns = job->watches.step_ns;
    return totals;
}

/* False when out of memory. The caller frees `report->tables`. */
static bool describe_tables(const struct generation *generation, Pb__ShardReport *report)
{
    const Pb__Job *spec = generation->live ? generation->live->job.spec : NULL;
    if (!spec || spec->n_tables == 0)
        return true;
    report->tables = malloc(spec->n_tables * (sizeof(Pb__TableReport *) + sizeof(Pb__TableReport)));
    if (!report->tables)
        return false;
    Pb__TableReport *table = (Pb__TableReport *)(report->tables + spec->n_tables);
    for (uint32_t i = 0; i < spec->n_tables; i++, table++) {
        struct table_counts counts = generation_count_table(generation, i);
        *table = (Pb__TableReport)PB__TABLE_REPORT__INIT;
        table->name = spec->tables[i]->name;
        table->width = spec->tables[i]->width;
        table->rows = counts.rows;
        table->cold_rows = counts.cold_rows;
        table->candidates = counts.candidates;
        table->memory_bytes = counts.memory_bytes;
        table->looked_up = counts.looked_up;
        table->updated = counts.updated;
        table->created = counts.created;
        table->evicted = counts.evicted;
        table->refused = counts.refused;
        table->overflowed = counts.overflowed;
        report->tables[report->n_tables++] = table;
    }
    return true;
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
    watches_update(&job->watches, 0);
    Pb__Totals totals = count_totals(job);
    Pb__Point point = point_message(roster_furthest_point(roster));
    if (job->generation.phase == PB__PHASE__READY && queue && queue->rostered > 0 &&
        !queue->spec->async)
        point.step--; /* the one that is under way */
    Pb__Point checkpoint = point_message(job->files.catalog->whole);
    Pb__ShardReport report = PB__SHARD_REPORT__INIT;
    report.point = &point;
    report.checkpoint = &checkpoint;
    report.totals = &totals;
    describe_job(job, &report);
    Pb__WorkerReport *records[MAX_WORKERS];
    report.workers = records;
    for (uint32_t i = 0; with_workers && i < roster->count; i++)
        records[report.n_workers++] = &roster->workers[i]->watch->record;
    Pb__JobReports list = PB__JOB_REPORTS__INIT;
    list.n_jobs = 1;
    list.jobs = &(Pb__ShardReport *){&report};
    bool room = (!with_workers || describe_tables(&job->generation, &report)) &&
                append(listed ? &list.base : &report.base, out);
    free(report.tables);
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
