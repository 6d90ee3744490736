#include "psd/job/overdue.h"

#include "psd/job/callers.h"

#define USUAL_STEPS 10
#define USUAL_STEPS_TO_STOP 2
#define AVERAGED_STEPS 4

/* Those who hold the job up. */
struct culprits {
    uint32_t ids[MAX_WORKERS], count;
};

void overdue_clear(struct overdue *overdue)
{
    *overdue = (struct overdue){.ending = overdue->ending};
}

/* A step that was held up counts too. So a job whose steps are slower than the limit raises it. */
static void time_steps(struct overdue *overdue, const struct queue *queue, uint64_t awake_ms)
{
    overdue->step_ms = overdue->stepping ? overdue->step_ms + awake_ms : 0;
    overdue->stepping = queue->rostered > 0;
    if (queue->next_step > overdue->step && overdue->step_ms > 0) {
        uint64_t steps = queue->next_step - overdue->step;
        uint64_t each_ms = overdue->step_ms * (queue->spec->async ? queue->rostered : 1) / steps;
        uint64_t weight = overdue->usual_ms ? min_u64(steps, AVERAGED_STEPS) : AVERAGED_STEPS;
        overdue->usual_ms =
            (each_ms * weight + overdue->usual_ms * (AVERAGED_STEPS - weight)) / AVERAGED_STEPS;
    }
    if (queue->next_step != overdue->step)
        overdue->step_ms = overdue->held_ms = 0;
    overdue->step = queue->next_step;
}

static void add_culprit(struct member *member, void *context)
{
    struct culprits *culprits = context;
    culprits->ids[culprits->count++] = member->id;
}

static void find_in_steps(const struct ending *ending, struct culprits *culprits)
{
    const struct queue *queue = ending->roster->queue;
    queue_visit_laggards(queue, add_culprit, culprits);
    struct callers callers = callers_survey(ending->roster);
    bool looks = culprits->count == 0 && spec_is_held(queue->spec);
    for (uint32_t i = 0; looks && i < queue->member_count; i++) {
        if (callers_blame_ms(callers, worker_of(queue->members[i])) > 0)
            add_culprit(queue->members[i], culprits);
    }
    if (culprits->count > 0 || queue_missing(queue, ending->env->clock->now_ms) > 0)
        return;
    /* Nobody is ahead, but a newcomer, or the job's end, may be waiting for all of them. */
    bool awaited = ending->stop_requested;
    for (uint32_t i = 0; i < queue->member_count; i++)
        awaited |= queue->members[i]->asking;
    for (uint32_t i = 0; i < queue->member_count && awaited; i++) {
        struct member *member = queue->members[i];
        if (!member->asking &&
            (member->first_step != NO_STEP || queue->spec->async || ending->stop_requested))
            add_culprit(member, culprits);
    }
}

/* One that has the final values may be saving them, so it is given all the time that nobody else
 * needs. */
static void find_at_end(const struct ending *ending, struct culprits *culprits)
{
    bool needed = ending->stop_requested;
    EACH_SESSION(session, ending->barriers->sessions)
        needed |= !session->joined && session->has_seat;
    for (uint32_t i = 0; i < ending->roster->count; i++) {
        const struct worker *worker = ending->roster->workers[i];
        if (needed || (ending->env->config->exit_when_done && !worker->session->done))
            culprits->ids[culprits->count++] = worker->id;
    }
}

static uint64_t limit_ms(const struct overdue *overdue, const struct worker *worker)
{
    const struct shard_config *config = overdue->ending->env->config;
    if (overdue->stopping && !(worker->stores && worker->session->done))
        return max_u64(min_u64(config->timeout_ms, config->step_timeout_ms),
                       USUAL_STEPS_TO_STOP * overdue->usual_ms);
    return max_u64(config->step_timeout_ms, USUAL_STEPS * overdue->usual_ms);
}

void overdue_tick(struct overdue *overdue, uint64_t awake_ms,
                  void (*expel)(void *context, struct worker *worker, const char *reason),
                  void *context)
{
    const struct ending *ending = overdue->ending;
    if (!ending->roster->queue)
        return;
    time_steps(overdue, ending->roster->queue, awake_ms);
    struct culprits culprits;
    culprits.count = 0;
    bool ended = ending->roster->generation->phase == PB__PHASE__ENDED;
    (ended ? find_at_end : find_in_steps)(ending, &culprits);
    /* A request to stop begins the count anew. */
    uint64_t held_ms = overdue->stopping == ending->stop_requested ? overdue->held_ms : 0;
    held_ms = culprits.count > 0 && !ending->barriers->snapshots->seals ? held_ms + awake_ms : 0;
    overdue->held_ms = held_ms;
    overdue->stopping = ending->stop_requested;
    for (uint32_t i = 0; i < culprits.count; i++) {
        struct worker *worker = roster_find(ending->roster, culprits.ids[i]);
        if (held_ms < limit_ms(overdue, worker))
            continue;
        struct error reason;
        error_format(&reason,
                     overdue->stopping
                         ? "the job is to stop, and it has not in %g s"
                         : "it kept the others waiting for %g s; see psd's --step-timeout",
                     (double)held_ms / 1000);
        expel(context, worker, reason.text);
        overdue->held_ms = 0;
    }
}
