/* A job that stands still explains itself: in the log, in heartbeats and to psctl status. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/job/shard_state.h"

#define LONG_WAIT_MS 2000
#define NAMED_WORKERS 3
#define RATE_WINDOW_MS 3000.0

/* ---- Watching */

static void raise_to(uint64_t *count, uint64_t value)
{
    *count = max_u64(*count, value);
}

/* Lanes see the same steps side by side, so the highest of their counts is the worker's. */
void report_merge(struct session *session, const struct peer_report *peer)
{
    struct watch *watch = &session->watch;
    raise_to(&watch->late, peer->late_steps);
    raise_to(&watch->counts.steps, peer->counts.steps);
    raise_to(&watch->counts.waited_ns, peer->counts.waited_ns);
    raise_to(&watch->counts.timed_steps, peer->counts.timed_steps);
    raise_to(&watch->counts.step_ns, peer->counts.step_ns);
    raise_to(&watch->counts.probes, peer->counts.probes);
    raise_to(&watch->counts.stale_updates, peer->counts.stale_updates);
}

static void note_peer(void *context, const struct peer_report *peer)
{
    struct shard *shard = context;
    struct session *session = workers_find(shard, peer->worker);
    if (!session)
        return;
    struct watch *watch = &session->watch;
    watch->mapped = peer->mapped;
    report_merge(session, peer);
    traffic_add(&watch->lanes_sum, peer->counts.traffic);
    if (peer->awaited) {
        watch->step = watch->awaited ? min_u64(watch->step, peer->step) : peer->step;
        watch->awaited = true;
    }
}

static void watch_worker(struct session *session, uint64_t elapsed_ms)
{
    struct watch *watch = &session->watch;
    const struct member *member = &session->member;
    /* The sum falls short once a lane has lost the worker. */
    raise_to(&watch->counts.traffic.gradient_bytes, watch->lanes_sum.gradient_bytes);
    raise_to(&watch->counts.traffic.value_bytes, watch->lanes_sum.value_bytes);
    if (session->enlisted && queue_awaits(&session->shard->queue, member)) {
        watch->awaited = true;
        watch->step = member->tickets[0].token.step;
    }
    bool still = watch->awaited && watch->awaited_step == watch->step + 1;
    watch->awaited_ms = still ? watch->awaited_ms + elapsed_ms : 0;
    watch->awaited_step = watch->awaited ? watch->step + 1 : 0;
    if (elapsed_ms == 0)
        return;
    double rate =
        (double)(member->issued_samples - watch->counted_samples) * 1000 / (double)elapsed_ms;
    double weight =
        watch->counted_samples ? (double)elapsed_ms / ((double)elapsed_ms + RATE_WINDOW_MS) : 1;
    watch->samples_per_second += weight * (rate - watch->samples_per_second);
    watch->counted_samples = member->issued_samples;
}

void report_watch(struct shard *shard, uint64_t elapsed_ms)
{
    if (shard->worker_count == 0)
        return;
    for (struct session *session = shard->sessions; session; session = session->next) {
        session->watch.awaited = false;
        session->watch.lanes_sum = (struct traffic){0};
    }
    timing_catch_up(shard);
    lanes_report(shard, note_peer, shard);
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->state == SESSION_ATTACHED)
            watch_worker(session, elapsed_ms);
    }
}

static bool holds_up(const struct session *session)
{
    if (session->shard->leader == session)
        return session->silent_ms >= LONG_WAIT_MS;
    return session->state == SESSION_ATTACHED &&
           (session->watch.awaited_ms >= LONG_WAIT_MS || session->silent_ms >= LONG_WAIT_MS);
}

static void describe_worker(const struct session *session, struct error *text)
{
    error_format(text, "%s%sworker %u (%s)", text->text, text->text[0] ? ", " : "", session->worker,
                 session->name);
    if (session->silent_ms >= LONG_WAIT_MS)
        error_format(text, "%s, silent for %" PRIu64 " s and evicted at %g s", text->text,
                     session->silent_ms / 1000, session->shard->config.timeout_ms / 1000.0);
    else
        error_format(text, "%s, alive but in step %" PRIu64 " for %" PRIu64 " s", text->text,
                     session->watch.step, session->watch.awaited_ms / 1000);
}

/* Empty if the shard waits for nobody. */
static struct error describe_wait(const struct shard *shard)
{
    struct error text = {""};
    if (ending_is_held_up(shard) && shard->phase == PB__PHASE__ENDED) {
        custody_describe(shard, &text);
        return text;
    }
    if (ending_is_held_up(shard)) {
        error_format(&text,
                     "its last checkpoint to succeed (%.400s). It tries again, and a signal to psd "
                     "discards the job",
                     shard->checkpoint_failure.text);
        return text;
    }
    if (shard->seals > 0 && shard->phase == PB__PHASE__READY) {
        error_format(&text,
                     "a checkpoint or an export, since --max-memory leaves no room for a copy");
        return text;
    }
    uint32_t missing = shard_has_queue(shard) ? queue_missing(&shard->queue, shard->now_ms) : 0;
    if (missing > 0) {
        error_format(&text, "%u more worker%s to join (%u of %u)", missing, plural(missing),
                     shard->queue.member_count, shard->queue.member_count + missing);
        return text;
    }
    uint32_t count = 0;
    for (const struct session *session = shard->sessions; session; session = session->next) {
        if (holds_up(session) && count++ < NAMED_WORKERS)
            describe_worker(session, &text);
    }
    if (count > NAMED_WORKERS)
        error_format(&text, "%s, and %u more", text.text, count - NAMED_WORKERS);
    return text;
}

static void send_heartbeats(struct shard *shard, const char *awaited, bool busy)
{
    Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
    heartbeat.awaited = (char *)awaited;
    heartbeat.busy = busy;
    heartbeat.stopping = shard->stop_requested;
    heartbeat.unstored = !busy && ending_is_held_up(shard);
    if (shard_has_queue(shard)) {
        heartbeat.step = shard->queue.next_step;
        heartbeat.position = shard->queue.position;
    }
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->state != SESSION_NEW)
            channel_send(session->channel, &heartbeat.base);
    }
}

void report_heartbeats(struct shard *shard)
{
    struct error wait = describe_wait(shard);
    if (wait.text[0] && shard->now_ms >= shard->quiet_until_ms) {
        log_line(shard->log, ending_is_held_up(shard) ? LOG_WARNING : LOG_INFO, "waiting for %s",
                 wait.text);
        shard->quiet_until_ms = shard->now_ms + REMINDER_MS;
    }
    send_heartbeats(shard, wait.text, false);
}

void shard_pulse(struct shard *shard)
{
    send_heartbeats(shard, "one of its threads to finish a pass over the model", true);
}

/* ---- Status */

static uint64_t lag_of(const struct session *session)
{
    const struct queue *queue = &session->shard->queue;
    const struct member *member = &session->member;
    if (!session->enlisted || member->first_step == NO_STEP)
        return 0;
    if (!queue->spec->async)
        return queue->next_step - min_u64(queue->next_step, member->next_step);
    uint64_t fastest = 0;
    for (uint32_t i = 0; i < queue->member_count; i++)
        fastest = max_u64(fastest, queue->members[i]->clock);
    return fastest - member->clock;
}

static void describe_session(struct session *session, Pb__WorkerReport *report)
{
    pb__worker_report__init(report);
    report->id = session->worker;
    report->name = session->name;
    report->address = session->channel->peer;
    report->expelled = session->expulsion != NULL;
    report->observer = session->observer;
    report->mapped = session->watch.mapped;
    report->lag = lag_of(session);
    report->samples_per_second = session->watch.samples_per_second;
    report->awaited = session->watch.awaited;
    report->awaited_ms = session->watch.awaited_ms;
    report->silent_ms = session->silent_ms;
    report->late = session->watch.late;
    report->rejected = session->watch.rejected;
    const struct worker_counts *counts = &session->watch.counts;
    report->gradient_bytes = counts->traffic.gradient_bytes;
    report->value_bytes = counts->traffic.value_bytes;
    report->samples = session->member.issued_samples;
    report->steps = counts->steps;
    report->waited_ns = counts->waited_ns;
    report->timed_steps = counts->timed_steps;
    report->step_ns = counts->step_ns;
    report->probes = counts->probes;
    report->stale_updates = counts->stale_updates;
}

static void describe_job(struct shard *shard, Pb__ShardReport *report)
{
    const struct tensors *live = shard->live;
    report->async = live->job.spec->async;
    report->steps = live->job.spec->steps;
    report->total_samples = live->job.spec->total_samples;
    report->variables = live->layout.variable_count;
    report->parameters = live->layout.parameters;
    report->value_bytes = live->elements * sizeof(float);
    report->late = shard->job.late;
    report->rejected = shard->job.rejected;
    report->evictions = shard->job.evictions;
    report->aggregate = live->job.spec->aggregate;
    report->checkpoint_ns = shard->job.whole_ns;
    if (shard_has_queue(shard))
        report->quorum_missing = queue_missing(&shard->queue, shard->now_ms);
}

uint8_t *shard_report(struct shard *shard, size_t *size, struct shard_counts *counts)
{
    report_watch(shard, 0);
    *counts = shard->counts;
    lanes_add_traffic(shard, &counts->traffic);
    Pb__Point point = point_message(lifecycle_point(shard));
    if (shard->phase == PB__PHASE__READY && shard->config.index == 0 && shard->queue.rostered > 0 &&
        !shard->live->job.spec->async)
        point.step--; /* the one that is under way */
    Pb__Point checkpoint = point_message(shard->catalog.whole);
    Pb__ShardReport report = PB__SHARD_REPORT__INIT;
    report.phase = shard->phase;
    report.point = &point;
    report.checkpoint = &checkpoint;
    report.checkpoint_failure = shard->checkpoint_failure.text;
    report.unstored = ending_is_held_up(shard);
    report.stopping = shard->stop_requested;
    report.clock_ns = shard->config.now_ns();
    if (shard->live)
        describe_job(shard, &report);
    Pb__WorkerReport *workers = calloc(shard->connection_count + 1, sizeof *workers);
    report.workers = calloc(shard->connection_count + 1, sizeof(Pb__WorkerReport *));
    bool room = workers && report.workers;
    for (struct session *session = shard->sessions; room && session; session = session->next) {
        if (session->state != SESSION_ATTACHED)
            continue;
        describe_session(session, &workers[report.n_workers]);
        report.workers[report.n_workers] = &workers[report.n_workers];
        report.n_workers++;
        report.late += session->watch.late;
        report.rejected += session->watch.rejected;
        counts->late += session->watch.late;
        counts->rejected += session->watch.rejected;
    }
    uint8_t *bytes = room ? malloc(pb__shard_report__get_packed_size(&report) + 1) : NULL;
    *size = bytes ? pb__shard_report__pack(&report, bytes) : 0;
    free(report.workers);
    free(workers);
    return bytes;
}

static bool send_report(struct session *session)
{
    size_t size = 0;
    struct shard_counts counts;
    uint8_t *bytes = shard_report(session->shard, &size, &counts);
    if (!bytes)
        return false;
    channel_send_copy(session->channel, &((Pb__Report)PB__REPORT__INIT).base, bytes, size);
    free(bytes);
    return true;
}

void report_status(struct session *asker)
{
    if (!send_report(asker))
        session_drop(asker, false, "psd is out of memory");
}

void report_to_followers(struct shard *shard)
{
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->follows)
            send_report(session);
    }
}
