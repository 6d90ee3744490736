/* The times that shard 0 takes from its token queue: how long the job's steps are, and what lanes
 * cannot see of a worker. That is all of it in async mode, and the waits of a deterministic job. */
#include "psd/job/shard_state.h"

const uint32_t step_bucket_ms[STEP_BUCKETS - 1] = {
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000, 300000};

static void count_step(struct shard *shard, uint64_t duration_ns)
{
    size_t bucket = 0;
    while (bucket < STEP_BUCKETS - 1 && duration_ns > step_bucket_ms[bucket] * (uint64_t)1000000)
        bucket++;
    shard->counts.steps[bucket]++;
    shard->counts.step_ns += duration_ns;
}

void timing_opening(struct shard *shard)
{
    if (shard->queue.spec->async)
        return;
    uint64_t now_ns = shard->config.now_ns();
    if (shard->job.opened_ns)
        count_step(shard, now_ns - shard->job.opened_ns);
    shard->job.opened_ns = now_ns;
}

void timing_pause(struct shard *shard, bool whole)
{
    if (whole && shard->job.opened_ns)
        count_step(shard, shard->config.now_ns() - shard->job.opened_ns);
    shard->job.opened_ns = 0;
}

void timing_token(struct session *session)
{
    if (session->shard->queue.spec->async)
        session->watch.token_ns = session->shard->config.now_ns();
}

void timing_ask(struct session *session)
{
    struct watch *watch = &session->watch;
    timing_catch_up(session->shard);
    if (!watch->token_ns)
        return;
    uint64_t duration_ns = session->shard->config.now_ns() - watch->token_ns;
    watch->token_ns = 0;
    watch->counts.steps++;
    watch->counts.timed_steps++;
    watch->counts.step_ns += duration_ns;
    count_step(session->shard, duration_ns);
}

static void charge(struct member *member, void *elapsed_ns)
{
    CONTAINER_OF(member, struct session, member)->watch.counts.waited_ns += *(uint64_t *)elapsed_ns;
}

void timing_catch_up(struct shard *shard)
{
    const Pb__Job *spec = shard->queue.spec;
    if (!shard_has_queue(shard) || !(spec->async ? spec->max_staleness : spec_adds_in_turn(spec)))
        return;
    uint64_t now_ns = shard->config.now_ns(), elapsed_ns = now_ns - shard->job.charged_ns;
    if (shard->job.charged_ns && elapsed_ns < STANDSTILL_NS)
        queue_visit_laggards(&shard->queue, charge, &elapsed_ns);
    shard->job.charged_ns = now_ns;
}

static bool queue_times(const struct shard *shard)
{
    return shard->queue.spec->async || spec_adds_in_turn(shard->queue.spec);
}

/* Who was last in a sync step is sure only when somebody has finished the next. */
void delays_note_ask(struct session *session, uint64_t own_ns)
{
    struct shard *shard = session->shard;
    if (!queue_times(shard))
        return;
    struct delays *delays = &session->watch.delays;
    uint64_t next_step = shard->queue.spec->async ? 0 : session->member.next_step;
    const struct arrival *before = &shard->job.last_asks[(next_step + 1) % 2];
    if (before->next_step + 1 == next_step && delays->asked_ns &&
        before->at_ns > delays->asked_ns) {
        uint64_t wait_ns = before->at_ns - delays->asked_ns;
        delays->held_ns = delays_slower_ns(before, delays, wait_ns);
        delays->crossing_ns = wait_ns - delays->held_ns;
        session->watch.held_for = *before;
    }
    delays->asked_ns = shard->config.now_ns();
    delays->own_ns = own_ns;
    arrival_note(&shard->job.last_asks[next_step % 2], session->worker, session->name, next_step,
                 delays->asked_ns, own_ns);
}

Pb__Delays *delays_of_session(struct session *session, Pb__Delays *room)
{
    struct shard *shard = session->shard;
    struct watch *watch = &session->watch;
    struct delays *delays = &watch->delays;
    if (!queue_times(shard))
        return NULL;
    if (shard->queue.spec->async) { /* whoever asked last has set this token free */
        watch->held_for = shard->job.last_asks[0];
        delays->held_ns = watch->held_for.at_ns - delays->asked_ns;
    }
    delays->holding_ns = watch->counts.waited_ns - delays->told_waited_ns;
    delays->told_waited_ns = watch->counts.waited_ns;
    return delays_tell(delays, &watch->held_for, room);
}
