/* A training loop that hangs goes on sending heartbeats. Shard 0 evicts it once the job has stood
 * still for it much longer than a step takes, and much sooner after a request to stop. */
#include "psd/job/shard_state.h"

#define USUAL_STEPS 10
#define USUAL_STEPS_TO_STOP 2
#define AVERAGED_STEPS 4

/* A step that was held up counts too. So a job whose steps are slower than the limit raises it. */
static void time_steps(struct shard *shard, uint64_t awake_ms)
{
    struct standstill *still = &shard->job.standstill;
    const struct queue *queue = &shard->queue;
    still->step_ms = still->stepping ? still->step_ms + awake_ms : 0;
    still->stepping = queue->rostered > 0;
    if (queue->next_step > still->step && still->step_ms > 0) {
        uint64_t steps = queue->next_step - still->step;
        uint64_t each_ms = still->step_ms * (queue->spec->async ? queue->rostered : 1) / steps;
        uint64_t weight = still->usual_ms ? min_u64(steps, AVERAGED_STEPS) : AVERAGED_STEPS;
        still->usual_ms =
            (each_ms * weight + still->usual_ms * (AVERAGED_STEPS - weight)) / AVERAGED_STEPS;
    }
    if (queue->next_step != still->step)
        still->step_ms = still->held_ms = 0;
    still->step = queue->next_step;
}

/* ---- Who holds the job up. Each marks those, and returns how many they are. */

static void mark_laggard(struct member *member, void *count)
{
    CONTAINER_OF(member, struct session, member)->overdue = true;
    ++*(uint32_t *)count;
}

static uint32_t mark_in_steps(struct shard *shard)
{
    const struct queue *queue = &shard->queue;
    uint32_t count = 0;
    queue_visit_laggards(queue, mark_laggard, &count);
    if (count > 0 || queue_missing(queue, shard->now_ms) > 0)
        return count;
    /* Nobody is ahead, but a newcomer, or the job's end, may be waiting for all of them. */
    bool awaited = shard->stop_requested;
    for (uint32_t i = 0; i < queue->member_count; i++)
        awaited |= queue->members[i]->asking;
    for (uint32_t i = 0; i < queue->member_count && awaited; i++) {
        struct member *member = queue->members[i];
        if (!member->asking &&
            (member->first_step != NO_STEP || queue->spec->async || shard->stop_requested))
            mark_laggard(member, &count);
    }
    return count;
}

/* One that has the final values may be saving them, so it is given all the time that nobody else
 * needs. */
static uint32_t mark_at_end(struct shard *shard)
{
    bool needed = shard->stop_requested;
    for (const struct session *session = shard->sessions; session; session = session->next)
        needed |= session->state == SESSION_OPEN && session->has_seat;
    uint32_t count = 0;
    for (struct session *session = shard->sessions; session; session = session->next) {
        session->overdue = session->state == SESSION_ATTACHED &&
                           (needed || (shard->config.exit_when_done && !session->done));
        count += session->overdue;
    }
    return count;
}

/* ---- Evicting */

static uint64_t limit_ms(const struct session *session)
{
    const struct shard *shard = session->shard;
    const struct shard_config *config = &shard->config;
    uint64_t usual_ms = shard->job.standstill.usual_ms;
    if (shard->stop_requested && !(session->stores && session->done))
        return max_u64(min_u64(config->timeout_ms, config->step_timeout_ms),
                       USUAL_STEPS_TO_STOP * usual_ms);
    return max_u64(config->step_timeout_ms, USUAL_STEPS * usual_ms);
}

void overdue_tick(struct shard *shard, uint64_t awake_ms)
{
    struct standstill *still = &shard->job.standstill;
    if (!shard_has_queue(shard))
        return;
    time_steps(shard, awake_ms);
    for (struct session *session = shard->sessions; session; session = session->next)
        session->overdue = false;
    uint32_t count = shard->phase == PB__PHASE__ENDED ? mark_at_end(shard) : mark_in_steps(shard);
    uint64_t held_ms = still->held_ms = count > 0 && !shard->seals ? still->held_ms + awake_ms : 0;
    for (struct session *session = shard->sessions, *next = NULL; session; session = next) {
        next = session->next;
        if (!session->overdue || held_ms < limit_ms(session))
            continue;
        struct error reason;
        if (shard->stop_requested)
            error_format(&reason, "the job is to stop, and it has not in %g s",
                         (double)held_ms / 1000);
        else
            error_format(&reason, "it kept the others waiting for %g s; see psd's --step-timeout",
                         (double)held_ms / 1000);
        workers_expel(session, reason.text);
        still->held_ms = 0;
    }
}
