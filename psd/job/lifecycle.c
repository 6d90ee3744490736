/* Starting, restoring and ending a job. A shard decides none of this: the worker that holds the
 * lead looks at all shards, and tells each where its values are to come from. */
#include <stdlib.h>
#include <string.h>

#include "psd/job/shard_state.h"

#define YOUTH_MS 1000 /* twice the longest pause between a worker's tries */

/* ---- The lead */

static void pass_lead(struct shard *shard)
{
    if (shard->leader)
        return;
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->claim && (!shard->leader || session->claim < shard->leader->claim))
            shard->leader = session;
    }
    if (shard->leader)
        channel_send(shard->leader->channel, &((Pb__Lead)PB__LEAD__INIT).base);
}

void lifecycle_release_lead(struct session *session)
{
    session->claim = 0;
    if (session->shard->leader == session) {
        session->shard->leader = NULL;
        pass_lead(session->shard);
    }
}

/* ---- State */

struct point lifecycle_point(struct shard *shard)
{
    struct point point = shard->job.reached;
    if (shard->phase != PB__PHASE__READY)
        return point;
    lanes_progress(shard, &point);
    if (shard_has_queue(shard))
        point_raise(&point, shard->queue.next_step, shard->queue.position);
    return point;
}

struct state_room {
    Pb__Point ended[REMEMBERED_ENDS], *ended_list[REMEMBERED_ENDS], points[MAX_PARTS];
    Pb__Part parts[MAX_PARTS], *part_list[MAX_PARTS];
};

static void list_history(const struct shard *shard, Pb__State *state, struct state_room *room)
{
    state->ended = room->ended_list;
    for (size_t i = 0; i < REMEMBERED_ENDS && shard->ended[i].job; i++) {
        room->ended[i] = point_message(shard->ended[i]);
        state->ended[state->n_ended++] = &room->ended[i];
    }
    state->parts = room->part_list;
    for (size_t i = 0; i < shard->catalog.count; i++) {
        room->parts[i] = part_message(shard->catalog.parts[i], &room->points[i]);
        state->parts[state->n_parts++] = &room->parts[i];
    }
}

static void send_state(struct session *session)
{
    struct shard *shard = session->shard;
    struct state_room *room = malloc(sizeof *room);
    if (!room) {
        session_drop(session, false, "psd is out of memory");
        return;
    }
    Pb__Point point = point_message(lifecycle_point(shard));
    Pb__State state = PB__STATE__INIT;
    state.phase = shard->phase;
    state.point = &point;
    state.stamp = shard->job.stamp;
    state.workers = shard->worker_count;
    state.busy = shard_is_busy(shard) || shard->termination.begun;
    state.unstored = shard->phase == PB__PHASE__ENDED && ending_is_held_up(shard);
    state.young = shard->counts.generations == 0 && shard->now_ms - shard->born_ms < YOUTH_MS;
    state.lost_workers = shard->job.last_worker_id && !shard->job.left_in_order;
    state.lost_lately =
        state.lost_workers && shard->now_ms - shard->job.left_ms < shard->config.timeout_ms;
    state.read_failure = shard->read_failure.text;
    list_history(shard, &state, room);
    if (shard->live)
        channel_send_copy(session->channel, &state.base, shard->live->job.bytes,
                          shard->live->job.size);
    else
        channel_send_copy(session->channel, &state.base, shard->catalog.job,
                          shard->catalog.count ? shard->catalog.job_size : 0);
    session->seen_changes = shard->changes;
    free(room);
}

/* ---- Generations */

static void drop_workers(struct shard *shard)
{
    for (struct session *session = shard->sessions, *next = NULL; session; session = next) {
        next = session->next;
        if (session->state >= SESSION_ATTACHED)
            session_drop(session, false, "the job is being recovered");
    }
}

/* Ends the generation and keeps its values. */
static void stop_generation(struct shard *shard)
{
    shard->phase = PB__PHASE__EMPTY;
    snapshots_cancel(shard);
    lanes_stop(shard);
    drop_workers(shard);
    spec_free(&shard->job.pending);
    shard->job = (struct generation){0};
}

void lifecycle_free(struct shard *shard)
{
    stop_generation(shard);
    lanes_destroy_tensors(shard, shard->live);
    shard->live = NULL;
}

static void log_start(const struct shard *shard)
{
    const struct tensors *live = shard->live;
    const struct generation *job = &shard->job;
    if (job->restored.job)
        log_info(shard->log, "job %016" PRIx64 " resumes from the checkpoint of step %" PRIu64,
                 job->start.job, job->start.step);
    else if (job->start.step > 0)
        log_info(shard->log, "job %016" PRIx64 " goes on at step %" PRIu64, job->start.job,
                 job->start.step);
    else
        log_info(shard->log,
                 "job %016" PRIx64 " starts in %s mode: %u variable%s, %" PRIu64
                 " parameters, %.1f MiB of them here",
                 job->start.job, live->job.spec->async ? "async" : "sync",
                 live->layout.variable_count, plural(live->layout.variable_count),
                 live->layout.parameters, (double)live->elements * sizeof(float) / MIB);
}

static bool needs_checkpoints(const struct shard *shard)
{
    return shard->config.disk && !spec_is_in_values(shard->live->job.spec);
}

/* The values are valid. `leader` may be NULL. */
static void start_generation(struct shard *shard, struct session *leader)
{
    shard->job.seeder = NULL;
    shard->live->part = shard_part(shard, shard->job.start);
    if (!lanes_start(shard)) {
        log_error(shard->log, "out of memory for the job's accumulators");
        if (leader)
            session_drop(leader, true, "psd is out of memory; use more shards");
        return;
    }
    shard->phase = PB__PHASE__READY;
    shard->job.checkpoint_step = shard->job.start.step;
    shard->job.checkpoint_ms = shard->job.began_ms = shard->now_ms;
    shard->job.whole_ns = shard->config.now_ns();
    shard->counts.generations++;
    if (shard->job.restored.job || shard->catalog.whole.job != shard->job.start.job)
        shard->catalog.whole = shard->job.restored;
    /* It has come to depend on a checkpoint, or has lost the one that it had. */
    shard->job.wanted = shard->job.wanted_persist =
        shard->config.index == 0 && shard->job.start.step > 0 && !shard->catalog.whole.job &&
        needs_checkpoints(shard);
    if (shard_has_queue(shard))
        workers_start_queue(shard);
    log_start(shard);
    if (leader)
        send_state(leader);
}

/* A job that cannot recover from its workers' values has a checkpoint before it has a step. */
static void finish_seeding(struct shard *shard)
{
    bool fresh = shard->job.start.step == 0 && !shard->job.restored.job;
    if (!fresh || !needs_checkpoints(shard) || !snapshots_save_initial(shard))
        start_generation(shard, shard->job.seeder);
}

void lifecycle_saved_initial(struct shard *shard)
{
    if (!shard->exited)
        start_generation(shard, shard->job.seeder);
}

/* Gives tensors the terms that a Reset brought. Its model is the same. */
static void adopt_job(struct tensors *tensors, struct packed_spec *job)
{
    spec_free(&tensors->job);
    tensors->job = *job;
    *job = (struct packed_spec){0};
}

/* A file that could not be read when psd started was listed by its name alone. */
static bool corrects_catalog(struct shard *shard, const struct tensors *tensors)
{
    struct part listed = shard->loading_part, read = tensors->part;
    if (listed.point.position == read.point.position && listed.ended == read.ended)
        return false;
    shard_found(shard, read, tensors->job.bytes, tensors->job.size);
    return true;
}

void lifecycle_restored(struct shard *shard, struct tensors *tensors, struct session *leader)
{
    struct error difference;
    if (tensors &&
        spec_compare_model(shard->job.pending.spec, tensors->job.spec, &difference) < 0) {
        log_error(shard->log, "skipping a checkpoint of another model: %s", difference.text);
        catalog_forget(&shard->catalog, tensors->part);
        tensors_destroy(tensors);
        tensors = NULL;
    }
    if (tensors && corrects_catalog(shard, tensors)) {
        tensors_destroy(tensors);
        tensors = NULL; /* the leader is to look again */
    }
    if (tensors) {
        adopt_job(tensors, &shard->job.pending);
        shard->live = tensors;
        start_generation(shard, leader);
        return;
    }
    spec_free(&shard->job.pending);
    if (leader)
        send_state(leader);
}

/* ---- Reset */

static bool can_reset(const struct session *session, const Pb__Reset *reset,
                      const struct packed_spec *job)
{
    const struct shard *shard = session->shard;
    struct error difference;
    if (session->seen_changes != shard->changes || shard_is_busy(shard) || shard->termination.begun)
        return false;
    if (custody_holds(shard) && !reset->discard)
        return false;
    if (shard->worker_count > 0 && (reset->discard || reset->point->job != shard->job.start.job))
        return false;
    if (reset->source == PB__SOURCE__KEEP)
        return shard->phase == PB__PHASE__READY && shard->job.start.job == reset->point->job &&
               spec_compare_model(job->spec, shard->live->job.spec, &difference) == 0;
    return reset->source == PB__SOURCE__SEED ||
           catalog_serving(&shard->catalog, shard_part(shard, point_from(reset->restored)));
}

/* Values, optimizer state and accumulator, and a bf16 copy. A snapshot does without room of its own
 * if it must. */
static int check_memory(const struct shard *shard, const Pb__Job *spec, uint64_t *needed_bytes,
                        struct error *error)
{
    double arrays = 1.0 + spec_slots(spec) + !spec->async + (spec->wire ? 0.5 : 0);
    /* The layout of a job that is far too large would itself be large. */
    double even_bytes = 0;
    for (size_t i = 0; i < spec->n_variables; i++)
        even_bytes += (double)variable_elements(spec->variables[i]) * sizeof(float);
    even_bytes /= shard->config.count;
    if ((even_bytes - MAX_CHUNK_BYTES) * arrays > (double)shard->config.max_bytes)
        return tensors_check_size(even_bytes * arrays, shard->config.max_bytes, error);
    struct layout layout;
    if (layout_init(&layout, spec, shard->config.count, error) < 0)
        return -1;
    double bytes = (double)layout.shares[shard->config.index].elements * sizeof(float) * arrays;
    layout_free(&layout);
    *needed_bytes = (uint64_t)bytes;
    return tensors_check_size(bytes, shard->config.max_bytes, error);
}

static void begin_seeding(struct session *session, const struct packed_spec *job)
{
    struct shard *shard = session->shard;
    struct error error;
    shard->live = tensors_create(shard_part(shard, shard->job.start), job->bytes, job->size,
                                 shard->config.max_bytes, &error);
    if (!shard->live) {
        log_error(shard->log, "%s", error.text);
        session_drop(session, true, error.text);
        return;
    }
    shard->job.seeder = session;
    if (shard->live->chunk_count == 0)
        finish_seeding(shard);
    else
        send_state(session);
}

static void carry_out(struct session *session, const Pb__Reset *reset, struct packed_spec *job)
{
    struct shard *shard = session->shard;
    bool named = shard->config.disk && shard->config.disk->named;
    if (named)
        catalog_drop_initial(&shard->catalog, reset->point->job);
    shard->stop_requested &= !reset->discard; /* that was meant for the old job */
    bool has_files = named && shard->catalog.count > 0;
    if (reset->discard && (shard->live || has_files))
        log_warning(shard->log, "%s restarts: the old job is discarded%s", session->name,
                    has_files ? ", and its checkpoints are moved to a subfolder" : "");
    if (reset->discard && has_files)
        catalog_set_aside(&shard->catalog);
    if (reset->state_lost)
        log_warning(shard->log, "%s seeds this shard's values%s", session->name,
                    spec_slots(job->spec) ? "; with no checkpoint, its optimizer state restarts"
                                          : "");
    if (reset->source == PB__SOURCE__KEEP)
        stop_generation(shard);
    else
        lifecycle_free(shard);
    shard->changes++;
    shard->phase = PB__PHASE__LOADING;
    shard->checkpoint_failure.text[0] = '\0';
    shard->job.stamp = reset->stamp;
    shard->job.start = shard->job.reached = point_from(reset->point);
    shard->job.restored = point_from(reset->restored);
    if (reset->source == PB__SOURCE__KEEP) {
        adopt_job(shard->live, job);
        start_generation(shard, session);
    } else if (reset->source == PB__SOURCE__SEED) {
        begin_seeding(session, job);
    } else {
        shard->job.pending = *job;
        *job = (struct packed_spec){0};
        fetches_load(session, shard_part(shard, shard->job.restored));
    }
}

/* Workers that had not noticed the loss may have pushed since the leader looked. */
static bool stops_short_of(struct shard *shard, struct point point)
{
    struct point reached = point;
    drop_workers(shard);
    lanes_progress(shard, &reached);
    return reached.step == point.step && reached.position == point.position;
}

static int receive_reset(struct session *session, const struct frame *frame, struct error *error)
{
    const Pb__Reset *reset = frame->header;
    struct packed_spec job;
    uint64_t needed_bytes = 0;
    if (!point_from(reset->point).job || !reset->stamp)
        return error_set(error, "it sent a Reset that names no job");
    if (spec_unpack(&job, frame->payload, frame->payload_size, error) < 0)
        return -1;
    if (!can_reset(session, reset, &job)) {
        session_drop(session, false, "the job changed meanwhile");
    } else if (check_memory(session->shard, job.spec, &needed_bytes, error) < 0) {
        log_warning(session->shard->log, "refused the job of %s: %s", session->name, error->text);
        session_drop(session, true, error->text);
    } else if (reset->source == PB__SOURCE__KEEP &&
               !stops_short_of(session->shard, point_from(reset->point))) {
        session_drop(session, false, "the job moved on meanwhile");
    } else {
        session->shard->job_bytes = needed_bytes;
        carry_out(session, reset, &job);
    }
    spec_free(&job);
    return 0;
}

static int receive_piece(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    if (shard->job.seeder != session) {
        session_drop(session, false, "the job changed meanwhile");
        return 0;
    }
    if (piece_store(shard->live, shard->job.seeded_chunks, frame, error) < 0)
        return -1;
    if (++shard->job.seeded_chunks == shard->live->chunk_count)
        finish_seeding(shard);
    return 0;
}

/* ---- The end */

void lifecycle_end(struct shard *shard, struct point point)
{
    struct point start = shard->job.start;
    bool outdated = shard->phase == PB__PHASE__LOADING || point.generation != start.generation;
    if (shard->phase == PB__PHASE__EMPTY || shard->phase == PB__PHASE__ENDED ||
        (outdated && shard_is_busy(shard)) || point.job != start.job ||
        point.generation < start.generation)
        return;
    memmove(&shard->ended[1], &shard->ended[0], sizeof shard->ended - sizeof point);
    shard->ended[0] = point;
    log_info(shard->log, "job %016" PRIx64 " has ended after %" PRIu64 " step%s", point.job,
             point.step, plural(point.step));
    if (outdated) {
        lifecycle_free(shard);
        return;
    }
    shard->phase = PB__PHASE__ENDED;
    shard->job.reached = point;
    shard->queue.over = true;
    Pb__Point where = point_message(point);
    Pb__End end = PB__END__INIT;
    end.point = &where;
    shard_broadcast(shard, &end.base);
    snapshots_begin(shard, (struct barrier){FINAL_SERIAL, point, shard->config.disk != NULL});
}

int lifecycle_receive(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    if (frame->type == MESSAGE_END) {
        lifecycle_end(shard, point_from(((const Pb__End *)frame->header)->point));
        return 0;
    }
    if (session->state != SESSION_OPEN)
        return frame_unexpected(frame, error);
    switch (frame->type) {
    case MESSAGE_CLAIM:
        session->claim = ++shard->claims;
        pass_lead(shard);
        return 0;
    case MESSAGE_RELEASE:
        lifecycle_release_lead(session);
        return 0;
    case MESSAGE_QUERY:
        send_state(session);
        return 0;
    case MESSAGE_RESET:
        return receive_reset(session, frame, error);
    default:
        return receive_piece(session, frame, error);
    }
}
