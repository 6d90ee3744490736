#include "psd/job/recovery.h"

#include <stdlib.h>
#include <string.h>

#include "psd/job/report.h"
#include "psd/job/workers.h"

#define YOUTH_MS 1000 /* twice the longest pause between a worker's tries */
#define RECOVERY_REASON "the job is being recovered"

static bool is_busy(const struct job_parts *job)
{
    return files_are_busy(&job->files, &job->snapshots) || job->partings.uploader;
}

/* ---- State */

struct state_room {
    Pb__Point ended[REMEMBERED_ENDS], *ended_list[REMEMBERED_ENDS], points[MAX_PARTS + 1];
    Pb__Part parts[MAX_PARTS + 1], *part_list[MAX_PARTS + 1];
};

static void list_history(const struct job_parts *job, Pb__State *state, struct state_room *room)
{
    state->ended = room->ended_list;
    for (size_t i = 0; i < REMEMBERED_ENDS && job->generation.ended[i].job; i++) {
        room->ended[i] = point_message(job->generation.ended[i]);
        state->ended[state->n_ended++] = &room->ended[i];
    }
    state->parts = room->part_list;
    const struct catalog *catalog = job->files.catalog;
    struct part kept = uploads_part(&job->uploads); /* which serves as a file does */
    for (size_t i = 0; i < catalog->count + (kept.count && !catalog_serving(catalog, kept)); i++) {
        room->parts[i] =
            part_message(i < catalog->count ? catalog->parts[i] : kept, &room->points[i]);
        state->parts[state->n_parts++] = &room->parts[i];
    }
}

/* `session` may be NULL, or have ended. */
static void send_state(struct job_parts *job, struct session *session)
{
    if (!session || !session->channel)
        return;
    struct state_room *room = malloc(sizeof *room);
    if (!room) {
        session_end(session, false, "psd is out of memory");
        return;
    }
    const struct generation *generation = &job->generation;
    const struct catalog *catalog = job->files.catalog;
    const struct shard_clock *clock = job->env.clock;
    Pb__Point point = point_message(roster_furthest_point(&job->roster));
    Pb__State state = PB__STATE__INIT;
    state.phase = generation->phase;
    state.point = &point;
    state.stamp = generation->stamp;
    state.workers = job->roster.trainers;
    state.busy = is_busy(job) || job->ending.closing.begun || generation->awaits_workers ||
                 job->move.halting || catalog->sends_spare ||
                 (generation->phase == PB__PHASE__EMPTY && *job->env.admits);
    state.unstored = generation->phase == PB__PHASE__ENDED && ending_is_held_up(&job->ending);
    state.young = generation->count == 0 && clock->now_ms - clock->born_ms < YOUTH_MS;
    state.lost_workers = job->roster.last_id && !job->roster.left_in_order;
    state.lost_lately =
        state.lost_workers && clock->now_ms - job->roster.left_ms < job->env.config->timeout_ms;
    state.worthless = generation->phase == PB__PHASE__READY &&
                      generation->live->job.spec->n_variables == 0 && job->roster.count == 0;
    state.read_failure = job->files.read_failure.text;
    list_history(job, &state, room);
    /* A returning worker takes its terms from what it takes for its own job. */
    bool listed = catalog->count > 0 && (generation->phase == PB__PHASE__EMPTY ||
                                         catalog->parts[0].point.job == generation->start.job);
    if (generation->live)
        channel_send_copy(session->channel, &state.base, generation->live->job.bytes,
                          generation->live->job.size);
    else
        channel_send_copy(session->channel, &state.base, catalog->spec,
                          listed ? catalog->spec_size : 0);
    session_note_looked(session);
    free(room);
}

/* ---- Generations */

/* Keeps the values. */
static void stop_generation(struct job_parts *job, const char *reason)
{
    watches_update(&job->watches, 0); /* the lanes' last counts */
    feeds_stop(&job->feeds, strcmp(reason, CLOSED_REASON) == 0);
    queue_copy_clear(&job->queue_copy);
    move_clear(&job->move);
    roster_drop_queue(&job->roster);
    barriers_cancel(&job->barriers);
    generation_stop(&job->generation);
    chains_clear(&job->chains);
    workers_drop_all(job, reason);
    partings_clear(&job->partings);
    roster_clear(&job->roster);
    watches_clear(&job->watches);
    custody_clear(&job->custody);
    ending_clear_generation(&job->ending);
    overdue_clear(&job->overdue);
}

void recovery_free(struct job_parts *job, const char *reason)
{
    stop_generation(job, reason);
    uploads_clear(&job->uploads, (struct point){0});
    generation_free(&job->generation);
}

static bool needs_checkpoints(const struct job_parts *job)
{
    const Pb__Job *spec = job->generation.live->job.spec;
    return job->env.config->disk && !spec_is_in_values(spec) && !spec_has_calls(spec);
}

/* The values are valid. Both may be NULL. */
static void run_generation(struct job_parts *job, struct session *leader,
                           const struct heritage *heritage)
{
    const struct generation *generation = &job->generation;
    struct catalog *catalog = job->files.catalog;
    bool first = job->env.index == 0;
    bool made = generation_run(&job->generation, heritage) &&
                (!first || generation->awaits_workers || workers_start_queue(job)) &&
                feeds_open(&job->feeds, FEED_GUARD, heritage != NULL);
    if (!made) {
        log_error(job->env.log, "out of memory for the job's accumulators");
        if (leader)
            session_end(leader, true, "psd is out of memory; use more shards");
        recovery_free(job, "psd is out of memory");
        return;
    }
    catalog_note_start(catalog, generation->start.job, generation->restored);
    barriers_start(&job->barriers);
    /* It has come to depend on a checkpoint, or has lost the one that it had. */
    schedule_start(&job->schedule, first && generation->start.step > 0 && !catalog->whole.job &&
                                       !heritage && needs_checkpoints(job));
    send_state(job, leader);
}

void recovery_inherit(struct job_parts *job, const struct heritage *heritage,
                      const struct job_parts *home)
{
    const Pb__Placement *placement = job->env.route->jobs[0];
    bool same = home->generation.stamp == heritage->stamp;
    sessions_note_change(&job->sessions);
    generation_inherit(&job->generation, heritage,
                       same ? home->generation.restored : (struct point){0});
    if (home->ending.stop_requested)
        ending_request_stop(&job->ending, home->ending.stops_alone);
    if (heritage->stamp == placement->stamp)
        roster_expect(&job->roster, placement);
    if (!heritage->takes_over)
        schedule_note_move(&job->schedule);
    run_generation(job, NULL, heritage);
}

/* A job that cannot recover from its workers' values has a checkpoint before it has a step. */
static void finish_seeding(struct job_parts *job)
{
    const struct generation *generation = &job->generation;
    struct part part = generation_part(generation, generation->start);
    part.initial = true;
    bool fresh = generation->start.step == 0 && !generation->restored.job;
    struct snapshot *snapshot =
        fresh && needs_checkpoints(job) ? snapshot_in_place(&job->snapshots, part) : NULL;
    if (snapshot && files_save(&job->files, snapshot))
        return;
    snapshot_release(snapshot);
    run_generation(job, generation->seeder, NULL);
}

void recovery_saved_initial(struct job_parts *job, const char *failure)
{
    if (failure)
        log_error(job->env.log, "the job starts without a checkpoint to return to: %s", failure);
    run_generation(job, job->generation.seeder, NULL);
}

static bool can_start_from(struct job_parts *job, const struct tensors *tensors)
{
    struct part listed = job->files.loading_part, read = tensors->part;
    struct error difference;
    if (spec_compare_model(job->generation.pending.spec, tensors->job.spec, &difference) < 0) {
        log_error(job->env.log, "skipping a checkpoint of another model: %s", difference.text);
        catalog_forget(job->files.catalog, read);
        return false;
    }
    if (listed.point.position == read.point.position && listed.ended == read.ended)
        return true;
    /* It could not be read when psd started, and was listed by its name alone. The leader is to
     * look again. */
    read.model = spec_fingerprint(tensors->job.spec);
    catalog_add(job->files.catalog, read, tensors->job.bytes, tensors->job.size);
    return false;
}

void recovery_loaded(struct job_parts *job, struct tensors *tensors, struct session *leader)
{
    if (tensors && can_start_from(job, tensors)) {
        generation_adopt(&job->generation, tensors);
        run_generation(job, leader, NULL);
        return;
    }
    lanes_destroy_tensors(&job->lanes, tensors);
    generation_lose_source(&job->generation);
    send_state(job, leader);
}

void recovery_end(struct job_parts *job, struct point point)
{
    const struct generation *generation = &job->generation;
    struct point start = generation->start;
    bool outdated = generation->phase == PB__PHASE__LOADING || point.generation != start.generation;
    if (generation->phase == PB__PHASE__EMPTY || generation->phase == PB__PHASE__ENDED ||
        (generation->awaits_workers && !outdated) || (outdated && is_busy(job)) ||
        point.job != start.job || point.generation < start.generation)
        return;
    report_refusals(job);
    generation_end(&job->generation, point, !outdated);
    if (outdated) {
        custody_let_go(&job->custody);
        recovery_free(job, RECOVERY_REASON);
        return;
    }
    if (job->roster.queue)
        queue_end(job->roster.queue);
    Pb__Point where = point_message(point);
    Pb__End end = PB__END__INIT;
    end.point = &where;
    sessions_broadcast(&job->sessions, generation->stamp, &end.base);
    barriers_begin(&job->barriers,
                   (struct barrier){FINAL_SERIAL, point, .persist = job->env.config->disk != NULL});
}

/* ---- Reset */

static bool can_reset(const struct job_parts *job, const struct session *session,
                      const Pb__Reset *reset, const Pb__Job *spec)
{
    const struct generation *generation = &job->generation;
    struct error difference;
    if (session->seen_changes != job->sessions.changes || is_busy(job) ||
        job->ending.closing.begun || job->move.halting ||
        (custody_holds(&job->custody) && !reset->discard))
        return false;
    if (job->roster.trainers > 0 && (reset->discard || reset->point->job != generation->start.job))
        return false;
    if (reset->source == PB__SOURCE__KEEP)
        return generation->phase == PB__PHASE__READY &&
               generation->start.job == reset->point->job &&
               spec_compare_model(spec, generation->live->job.spec, &difference) == 0;
    return reset->source == PB__SOURCE__SEED ||
           catalog_serving(job->files.catalog,
                           generation_part(generation, point_from(reset->restored)));
}

/* A job that has begun waits for memory that other jobs hold. A new one is refused. */
static bool has_memory(struct job_parts *job, struct session *session, const Pb__Reset *reset,
                       const Pb__Job *spec, uint64_t *needed_bytes)
{
    struct error refusal;
    double bytes = 0;
    uint64_t row_bytes = generation_count_rows(&job->generation).memory_bytes;
    enum admission admission =
        generation_measure(job->env.config, spec,
                           generation_part(&job->generation, (struct point){0}), &bytes,
                           &refusal) < 0
            ? ADMITTED_NEVER
            : budget_admit(job->env.budget, &job->generation.memory_bytes, row_bytes, bytes,
                           &refusal);
    if (admission == ADMITTED) {
        *needed_bytes = (uint64_t)bytes;
        return true;
    }
    bool final = admission == ADMITTED_NEVER ||
                 (admission == ADMITTED_ALONE && reset->point->generation <= 1);
    log_line(job->env.log, final ? LOG_WARNING : LOG_DEBUG, "refused the job of %s: %s",
             session->name, refusal.text);
    session_end(session, final, refusal.text);
    return false;
}

/* Workers that had not noticed the loss may have pushed since the leader looked. */
static bool stops_short_of(struct job_parts *job, struct point point)
{
    struct point reached = point;
    workers_drop_all(job, RECOVERY_REASON);
    lanes_progress(&job->lanes, &reached);
    return reached.step == point.step && reached.position == point.position;
}

static void tidy_for(struct job_parts *job, const struct session *session, const Pb__Reset *reset)
{
    struct catalog *catalog = job->files.catalog;
    bool named = job->env.config->disk && job->env.config->disk->named;
    if (named)
        catalog_drop_initial(catalog, reset->point->job);
    if (!reset->discard)
        return;
    ending_clear(&job->ending); /* a stop was meant for the old job */
    bool has_files = named && catalog->count > 0;
    if (job->generation.live || has_files)
        log_warning(job->env.log, "%s restarts: the old job is discarded%s", session->name,
                    has_files ? ", and its checkpoints are moved to a subfolder" : "");
    if (has_files)
        catalog_set_aside(catalog);
}

static void seed(struct job_parts *job, struct session *session)
{
    struct error error;
    if (generation_seed(&job->generation, session, &error) < 0) {
        log_error(job->env.log, "%s", error.text);
        session_end(session, true, error.text);
    } else if (generation_is_seeded(&job->generation)) {
        finish_seeding(job);
    } else {
        send_state(job, session);
    }
}

static void carry_out(struct job_parts *job, struct session *session, const Pb__Reset *reset,
                      struct packed_spec *spec)
{
    struct generation *generation = &job->generation;
    uint64_t needed_bytes = 0;
    bool keeps = reset->source == PB__SOURCE__KEEP;
    if (!has_memory(job, session, reset, spec->spec, &needed_bytes))
        return;
    if (keeps && !stops_short_of(job, point_from(reset->point))) {
        session_end(session, false, "the job moved on meanwhile");
        return;
    }
    tidy_for(job, session, reset);
    if (reset->state_lost)
        log_warning(job->env.log, "%s seeds this shard's values%s", session->name,
                    spec_slots(spec->spec) ? "; with no checkpoint, its optimizer state restarts"
                                           : "");
    stop_generation(job, RECOVERY_REASON);
    uploads_clear(&job->uploads, point_from(reset->point));
    if (!keeps)
        generation_free(generation);
    sessions_note_change(&job->sessions);
    barriers_forget_failure(&job->barriers);
    generation_begin(generation, reset, spec, needed_bytes);
    session->reset_stamp = reset->stamp;
    struct error error;
    if (generation_shelve(generation, &error) < 0) {
        generation_lose_source(generation);
        session_end(session, true, error.text);
    } else if (keeps) {
        generation_adopt(generation, generation->live);
        run_generation(job, session, NULL);
    } else if (reset->source == PB__SOURCE__SEED) {
        seed(job, session);
    } else {
        files_load(&job->files, session, generation_part(generation, generation->restored));
    }
}

static int receive_reset(struct job_parts *job, struct session *session, const struct frame *frame,
                         struct error *error)
{
    const Pb__Reset *reset = frame->header;
    struct packed_spec spec;
    if (!point_from(reset->point).job || !reset->stamp)
        return error_set(error, "it sent a Reset that names no job");
    if (spec_unpack(&spec, frame->payload, frame->payload_size, error) < 0)
        return -1;
    if (spec.spec->n_tables > 0 && reset->source == PB__SOURCE__SEED &&
        !point_from(reset->restored).job && (reset->state_lost || reset->point->step > 0))
        session_end(session, true, "a job with tables cannot go on without their rows");
    else if (can_reset(job, session, reset, spec.spec))
        carry_out(job, session, reset, &spec);
    else
        session_end(session, false, "the job changed meanwhile");
    spec_free(&spec);
    return 0;
}

static int receive_seed(struct job_parts *job, struct session *session, const struct frame *frame,
                        struct error *error)
{
    struct generation *generation = &job->generation;
    if (generation->seeder != session) {
        session_end(session, false, "the job changed meanwhile");
        return 0;
    }
    bool lacks_room = false;
    if ((frame->type == MESSAGE_PIECE
             ? generation_store_piece(generation, frame, error)
             : generation_store_records(generation, frame, &lacks_room, error)) < 0)
        return -1;
    if (lacks_room) {
        error_prepend(error, "cannot load the checkpoint's rows");
        log_error(job->env.log, "%s", error->text);
        session_end(session, true, error->text);
    } else if (generation_is_seeded(generation)) {
        finish_seeding(job);
    }
    return 0;
}

int recovery_receive(struct job_parts *job, struct session *session, const struct frame *frame,
                     struct error *error)
{
    if (session->joined)
        return frame_unexpected(frame, error);
    if (frame->type == MESSAGE_RESET)
        return receive_reset(job, session, frame, error);
    if (frame->type == MESSAGE_PIECE || frame->type == MESSAGE_RECORDS)
        return receive_seed(job, session, frame, error);
    if (frame->type == MESSAGE_CLAIM)
        session_claim(session, frame->header, workers_run_job(job));
    else if (frame->type == MESSAGE_RELEASE)
        session_release_lead(session);
    else
        send_state(job, session);
    return 0;
}
