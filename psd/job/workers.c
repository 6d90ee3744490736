#include "psd/job/workers.h"

#include "psd/job/callers.h"

#include <inttypes.h>
#include <stdlib.h>

#include "psd/job/report.h"

/* ---- Tokens */

static void on_opening(void *context)
{
    struct job_parts *job = context;
    watches_note_opening(&job->watches);
    schedule_at_opening(&job->schedule);
}

static void send_token(struct job_parts *job, struct worker *worker, const Pb__Token *token)
{
    Pb__Delays delays;
    Pb__Token told = *token;
    const struct newest_barrier *newest = &job->barriers.newest;
    told.store = newest->awaits_upload && newest->barrier.uploader == worker->id &&
                 newest->barrier.point.step == token->step;
    told.delays = watches_note_answer(&job->watches, worker, false, &delays);
    schedule_send_news(&job->schedule, worker->session);
    session_send(worker->session, &told.base);
}

static void send_last(struct job_parts *job, struct worker *worker)
{
    Pb__Point point = point_message(roster_next_point(&job->roster));
    Pb__Last last = PB__LAST__INIT;
    Pb__Delays delays;
    last.point = &point;
    /* Its loop may not hear of the stop before it is evicted. */
    last.store = job->ending.stop_requested && job->env.config->disk && worker->member.rank == 0;
    last.lost = spec_is_held(job->roster.queue->spec) && job->roster.queue->rostered == 0 &&
                point.step != job->generation.start.step &&
                job->generation.phase == PB__PHASE__READY;
    last.delays = watches_note_answer(&job->watches, worker, true, &delays);
    schedule_send_news(&job->schedule, worker->session);
    session_send(worker->session, &last.base);
}

static void send_answer(struct job_parts *job, struct worker *worker)
{
    struct answer *answer = &worker->answer;
    if (answer->kind == ANSWER_NONE || !queue_copy_covers(&job->queue_copy, answer->changes))
        return;
    if (answer->kind == ANSWER_TOKEN)
        send_token(job, worker, &answer->token);
    else
        send_last(job, worker);
    answer->kind = ANSWER_NONE;
}

static void on_token(void *context, struct member *member, const Pb__Token *token)
{
    struct job_parts *job = context;
    worker_of(member)->answer = (struct answer){ANSWER_TOKEN, *token, job->roster.queue->changes};
    send_answer(job, worker_of(member));
}

static void on_last(void *context, struct member *member)
{
    struct job_parts *job = context;
    worker_of(member)->answer = (struct answer){ANSWER_LAST, .changes = job->roster.queue->changes};
    send_answer(job, worker_of(member));
}

void workers_send_answers(struct job_parts *job)
{
    for (uint32_t i = 0; job->roster.queue && i < job->roster.count; i++)
        send_answer(job, job->roster.workers[i]);
}

bool workers_start_queue(struct job_parts *job)
{
    static const struct queue_hooks hooks = {on_opening, on_token, on_last};
    if (!roster_start_queue(&job->roster, &hooks, job))
        return false;
    watches_start(&job->watches);
    if (job->ending.stop_requested)
        queue_stop(job->roster.queue, job->env.clock->now_ms);
    return true;
}

/* ---- Going */

/* With `how`, the log tells of it. */
static void detach(struct job_parts *job, struct worker *worker, uint64_t used,
                   enum log_level level, const char *how)
{
    struct worker gone = *worker;
    bool parts = used != NO_STEP && spec_is_held(job->generation.live->job.spec);
    lanes_detach(&job->lanes, &worker->watch->record, worker->expulsion, how);
    slices_forget(&job->slices, worker);
    watches_note_going(&job->watches, worker);
    roster_remove(&job->roster, worker, used);
    free(gone.watch);
    if (gone.enlisted && !parts)
        schedule_advance(&job->schedule); /* a barrier may have waited for its next step */
    bool quiet = gone.observer || job->generation.phase == PB__PHASE__ENDED;
    if (how)
        log_line(job->env.log, quiet ? LOG_DEBUG : level, "worker %u (%s) %s; %u remain%s", gone.id,
                 gone.session->name, how, job->roster.trainers,
                 job->roster.trainers == 1 ? "s" : "");
}

static void evict_here(struct job_parts *job, struct worker *worker, const char *reason)
{
    struct error how;
    error_format(&how, "is evicted: %s", reason ? reason : "");
    bool ahead = job->move.stage == PB__PROGRESS__STAGE__STILL; /* it has heard of the move first */
    if (reason && !worker->observer && !ahead)
        roster_count_eviction(&job->roster);
    detach(job, worker, NO_STEP, ahead ? LOG_DEBUG : LOG_WARNING, reason ? how.text : NULL);
}

void workers_evict(struct job_parts *job, struct worker *worker, const char *reason)
{
    Pb__Evicted evicted = PB__EVICTED__INIT;
    evicted.worker = worker->id;
    evict_here(job, worker, reason);
    for (uint32_t i = 0; reason && job->env.count > 1 && i < job->roster.count; i++)
        session_send(job->roster.workers[i]->session, &evicted.base);
}

void workers_expel(void *job, struct worker *worker, const char *reason)
{
    struct session *session = worker->session;
    struct error whole;
    error_format(&whole, "psd evicted this worker: %s", reason);
    roster_blame(worker, whole.text);
    report_to_followers(job);
    workers_evict(job, worker, reason);
    session_end(session, false, whole.text);
}

void workers_break_deadlock(struct job_parts *job)
{
    struct error reason;
    uint64_t world = callers_find_deadlock(&job->roster, &reason);
    if (world)
        lanes_tell_discord(&job->lanes, world, reason.text);
}

void workers_poll(struct job_parts *job)
{
    struct error reason;
    for (uint32_t id = 0; (id = lanes_find_loss(&job->lanes, &reason));) {
        struct worker *worker = roster_find(&job->roster, id); /* or no lane would have it */
        struct session *session = worker->session;
        workers_evict(job, worker, reason.text);
        error_prepend(&reason, "psd lost a data connection of this worker");
        session_end(session, false, reason.text);
    }
}

void workers_drop_all(struct job_parts *job, const char *reason)
{
    EACH_SESSION(session, &job->sessions) {
        if (session->joined)
            session_end(session, false, reason);
    }
    while (job->roster.count > 0)
        workers_evict(job, job->roster.workers[job->roster.count - 1], NULL);
}

int workers_leave(struct job_parts *job, struct session *session, const struct frame *frame,
                  bool *answered, bool *ends_job, struct error *error)
{
    const Pb__Leave *leave = frame->header;
    if (!session->worker)
        return frame_unexpected(frame, error);
    if ((leave->used | leave->horizon | leave->position) >= MAX_COUNTER)
        return error_set(error, "it left at a step that does not exist");
    bool was_member = session->worker->enlisted, was_oldest = was_member;
    for (uint32_t i = 0; was_oldest && i < session->worker->member.rank; i++)
        was_oldest = job->roster.queue->members[i]->first_step == NO_STEP;
    detach(job, session->worker, leave->used, LOG_INFO,
           leave->finished ? "has finished" : "has left");
    generation_reach(&job->generation, leave->horizon, leave->position);
    if (leave->stored)
        custody_note_content(&job->custody, &job->roster);
    if (was_member && spec_is_held(job->roster.queue->spec))
        return partings_add(&job->partings, session, leave, was_oldest)
                   ? 0
                   : error_set(error, "out of memory");
    *answered = true;
    /* One that has attached may count itself in before its Enlist has come. */
    *ends_job = was_member && leave->finished && job->roster.trainers == 0;
    return 0;
}

/* ---- Coming */

bool workers_run_job(const struct job_parts *job)
{
    const struct queue *queue = job->roster.queue;
    return queue && job->generation.phase == PB__PHASE__READY &&
           (spec_is_held(queue->spec) ? queue->member_count : job->roster.trainers) > 0;
}

static void pass_lead_on(struct job_parts *job, struct session *session)
{
    if (workers_run_job(job))
        sessions_shorten_line(&job->sessions);
    session_release_lead(session);
}

void workers_answer_attach(struct worker *worker)
{
    Pb__Attached attached = PB__ATTACHED__INIT;
    attached.worker = worker->id;
    session_send(worker->session, &attached.base);
}

static void attach(struct job_parts *job, struct session *session, const Pb__Attach *attach)
{
    uint32_t id = job->env.index == 0 && !attach->resumes
                      ? roster_choose_id(&job->roster, session, attach->worker)
                      : attach->worker;
    bool first = id == 1 || job->roster.last_id == 0;
    session->reset_stamp = 0;
    if (job->generation.phase != PB__PHASE__READY || attach->stamp != job->generation.stamp ||
        attach->resumes != job->generation.awaits_workers || id == 0 ||
        roster_find(&job->roster, id) || job->ending.closing.begun) {
        session_end(session, false, "the job changed meanwhile");
        return;
    }
    if (job->roster.count == MAX_WORKERS) {
        session_end(session, true, "the job has reached the limit of 4096 workers");
        return;
    }
    if (attach->world && (attach->rank >= attach->size || attach->size > MAX_WORKERS)) {
        session_end(session, true, "there is no such rank");
        return;
    }
    struct watch *watch = malloc(sizeof *watch);
    struct worker *worker = watch ? roster_add(&job->roster, session, id, attach, watch) : NULL;
    if (!worker) {
        free(watch);
        session_end(session, false, "psd is out of memory");
        return;
    }
    watches_note_coming(&job->watches, worker);
    if (worker->stores)
        custody_note_promise(&job->custody);
    if (!worker->observer)
        sessions_note_change(&job->sessions);
    session_subscribe(session, job->generation.stamp);
    /* The first has the state that the generation begins with, so no step is to open without it. */
    if (!first || !spec_is_held(job->generation.live->job.spec))
        pass_lead_on(job, session);
    if (attach->resumes)
        return;
    job->env.config->host->wake(job->env.config->host); /* for a Link that has come first */
    log_info(job->env.log, "%s %u (%s) joined from %s", attach->observer ? "observer" : "worker",
             id, session->name, session->channel->peer);
    workers_answer_attach(worker);
}

static int enlist(struct job_parts *job, struct session *session, const Pb__Enlist *enlist,
                  struct error *error)
{
    if (enlist->samples == 0 || enlist->samples > MAX_SAMPLES)
        return error_set(error, "it asked for batches of %" PRIu64 " samples", enlist->samples);
    if (enlist->quorum > budget_max_seats(job->env.budget)) {
        budget_describe_seats(job->env.budget, error);
        error_prepend(error, "the job waits for %u workers", enlist->quorum);
        workers_evict(job, session->worker, error->text);
        session_end(session, true, error->text);
        return 0;
    }
    session_send(session, &((Pb__Enlisted)PB__ENLISTED__INIT).base);
    roster_enlist(&job->roster, session->worker, enlist);
    pass_lead_on(job, session);
    return 0;
}

/* ---- Frames */

static int note_broken(struct job_parts *job, struct worker *worker, const Pb__Broken *broken,
                       struct error *error)
{
    const Pb__Job *spec = job->generation.live->job.spec;
    if (broken->variable > spec->n_variables + spec->n_tables)
        return error_set(error, "it told of a variable that does not exist");
    watch_note_rejected(worker->watch);
    if (broken->variable)
        log_warning(job->env.log,
                    "worker %u's gradient of '%s' in step %" PRIu64
                    " is not finite, and is dropped with the rest of that step",
                    worker->id, spec_name(spec, broken->variable - 1), broken->step);
    else
        log_warning(job->env.log, "worker %u drops its step %" PRIu64 " as not finite", worker->id,
                    broken->step);
    return 0;
}

static int receive_from_member(struct job_parts *job, struct worker *worker,
                               const struct frame *frame, struct error *error)
{
    const Pb__Ask *ask = frame->type == MESSAGE_ASK ? frame->header : NULL;
    if (frame->type == MESSAGE_BROKEN)
        return note_broken(job, worker, frame->header, error);
    if (!ask && frame->type != MESSAGE_FLUSHED)
        return frame_unexpected(frame, error);
    if (ask)
        watches_note_ask(&job->watches, worker, ask->own_ns);
    if (ask || worker->member.asking)
        queue_ask(job->roster.queue, &worker->member, !ask || ask->flushed, job->env.clock->now_ms);
    return 0;
}

static void hear_of_eviction(struct job_parts *job, const Pb__Evicted *evicted)
{
    struct worker *worker = roster_find(&job->roster, evicted->worker);
    if (!worker)
        return;
    struct session *session = worker->session;
    evict_here(job, worker, "another shard lost it");
    session_end(session, false, "another shard lost this worker");
}

static void hear_evict(struct job_parts *job, const struct session *asker, const Pb__Evict *evict)
{
    struct worker *worker = roster_find(&job->roster, evict->worker);
    struct error reason;
    error_format(&reason, "%s asks for that", asker->name);
    if (worker)
        workers_expel(job, worker, reason.text);
}

static int hear_roster(struct job_parts *job, const struct session *session,
                       const struct frame *frame, struct error *error)
{
    const Pb__Roster *news = frame->header;
    if (news->n_workers != news->n_first_steps || job->env.index == 0)
        return frame_unexpected(frame, error);
    if (session_carries(session, generation_news(&job->generation)) &&
        !job->generation.awaits_workers && news->stamp == job->generation.stamp)
        roster_take(&job->roster, news);
    return 0;
}

int workers_receive(struct job_parts *job, struct session *session, const struct frame *frame,
                    struct error *error)
{
    struct worker *worker = session->worker;
    if (frame->type == MESSAGE_ROSTER)
        return hear_roster(job, session, frame, error);
    if (frame->type == MESSAGE_ENLIST && worker && job->roster.queue && !worker->enlisted &&
        !worker->observer)
        return enlist(job, session, frame->header, error);
    if (frame->type == MESSAGE_ATTACH && !session->joined)
        attach(job, session, frame->header);
    else if (frame->type == MESSAGE_EVICTED && session->joined)
        hear_of_eviction(job, frame->header);
    else if (frame->type == MESSAGE_EVICT)
        hear_evict(job, session, frame->header);
    else if (worker && worker->enlisted)
        return receive_from_member(job, worker, frame, error);
    else
        return frame_unexpected(frame, error);
    return 0;
}
