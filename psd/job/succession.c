#include "psd/job/succession.h"

#include <inttypes.h>

#include "psd/job/recovery.h"
#include "psd/job/workers.h"

/* The lost queue may have numbered some rosters and barriers that its copy never heard of. */
#define UNHEARD_NEWS (1 << 20)

static bool await_workers(const struct job_parts *job, const struct job_parts *home)
{
    if (job->env.clock->now_ms - job->generation.began_ms >
        data_timeout_ms(job->env.config->timeout_ms))
        return false;
    for (uint32_t i = 0; home->generation.stamp == job->generation.stamp && i < home->roster.count;
         i++) {
        const struct worker *worker = home->roster.workers[i];
        if (!worker->observer && !roster_find(&job->roster, worker->id))
            return true;
    }
    return false;
}

static const Pb__QueueMember *find_member(const Pb__Queue *state, uint32_t id)
{
    for (size_t i = 0; state && i < state->n_members; i++) {
        if (state->members[i]->id == id)
            return state->members[i];
    }
    return NULL;
}

/* One who was on no roster yet has nothing to lose by joining again. */
static bool restore_queue(struct job_parts *job, const struct job_parts *home)
{
    const Pb__Queue *state = job->generation.copied_queue;
    for (uint32_t i = job->roster.count; i-- > 0;) {
        struct session *session = job->roster.workers[i]->session;
        if (find_member(state, session->worker_id))
            continue;
        workers_evict(job, session->worker, NULL);
        session_end(session, false, MOVED_REASON);
    }
    if (!workers_start_queue(job))
        return false;
    roster_restore_queue(&job->roster, state, UNHEARD_NEWS, home->roster.last_id);
    for (uint32_t i = 0; i < job->roster.count; i++)
        roster_restore_member(&job->roster, job->roster.workers[i],
                              find_member(state, job->roster.workers[i]->id));
    watches_note_opening(&job->watches);
    barriers_skip_to(&job->barriers,
                     max_u64(state ? state->barrier : 0, job->barriers.newest.barrier.serial) +
                         UNHEARD_NEWS);
    return true;
}

bool succession_note_resumer(struct job_parts *job, struct worker *worker, const Pb__Attach *attach)
{
    const Pb__Roster *news = attach->roster;
    if (attach->barrier < MAX_COUNTER)
        barriers_skip_to(&job->barriers, attach->barrier);
    bool counts =
        news && news->n_workers == news->n_first_steps && news->stamp == job->generation.stamp;
    return (!counts || job->env.index == 0 || roster_set_aside(&job->roster, news)) &&
           lanes_park(&job->lanes, worker->id, worker->session->name);
}

void succession_advance(struct job_parts *job, const struct job_parts *home)
{
    struct point end = home->generation.ended[0];
    bool ended =
        end.job == job->generation.start.job && end.generation == job->generation.start.generation;
    if (job->generation.awaits_workers && !await_workers(job, home)) {
        generation_go_on(&job->generation);
        if (job->env.index == 0 && !restore_queue(job, home)) {
            recovery_free(job, "psd is out of memory");
            return;
        }
        roster_take_aside(&job->roster);
        for (uint32_t i = 0; i < job->roster.count; i++)
            workers_answer_attach(job->roster.workers[i]);
        for (uint32_t i = 0; job->roster.queue && i < job->roster.count; i++)
            schedule_send_news(&job->schedule, job->roster.workers[i]->session);
        lanes_go_on(&job->lanes);
    }
    /* Those who would have carried the end here may have left before the take-over. */
    if (ended && !job->generation.awaits_workers)
        recovery_end(job, end);
}
