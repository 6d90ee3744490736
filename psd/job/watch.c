#include "psd/job/watch.h"

#define RATE_WINDOW_MS 3000.0

const uint32_t step_bucket_ms[STEP_BUCKETS - 1] = {
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000, 300000};

static uint64_t now_ns(const struct watches *watches)
{
    return watches->roster->env->config->now_ns();
}

void watches_clear(struct watches *watches)
{
    watches->now = (struct generation_watch){0};
}

/* ---- What the token queue sees */

static void count_step(struct watches *watches, uint64_t began_ns)
{
    uint64_t duration_ns = now_ns(watches) - began_ns;
    size_t bucket = 0;
    while (bucket < STEP_BUCKETS - 1 && duration_ns > step_bucket_ms[bucket] * (uint64_t)1000000)
        bucket++;
    watches->steps[bucket]++;
    watches->step_ns += duration_ns;
}

static void close_step(struct watches *watches)
{
    if (watches->now.opened_ns)
        count_step(watches, watches->now.opened_ns);
    watches->now.opened_ns = 0;
}

void watches_note_opening(struct watches *watches)
{
    close_step(watches);
    if (!watches->roster->queue->spec->async)
        watches->now.opened_ns = now_ns(watches);
}

static void charge(struct member *member, void *elapsed_ns)
{
    worker_of(member)->watch->counts.waited_ns += *(uint64_t *)elapsed_ns;
}

/* Due before anything changes who waits. */
static void catch_up(struct watches *watches)
{
    const struct queue *queue = watches->roster->queue;
    if (!queue ||
        !(queue->spec->async ? queue->spec->max_staleness : spec_adds_in_turn(queue->spec)))
        return;
    uint64_t at_ns = now_ns(watches), elapsed_ns = at_ns - watches->now.charged_ns;
    if (watches->now.charged_ns && elapsed_ns < STANDSTILL_NS)
        queue_visit_laggards(queue, charge, &elapsed_ns);
    watches->now.charged_ns = at_ns;
}

static bool queue_times(const struct queue *queue)
{
    return queue->spec->async || spec_adds_in_turn(queue->spec);
}

/* Who was last in a sync step is sure only when somebody has finished the next. */
void watches_note_ask(struct watches *watches, struct worker *worker, uint64_t own_ns, bool again)
{
    const struct queue *queue = watches->roster->queue;
    struct watch *watch = worker->watch;
    struct delays *delays = &watch->delays;
    if (!again)
        catch_up(watches);
    if (watch->token_ns) {
        watch->counts.steps++;
        watch->counts.timed_steps++;
        watch->counts.step_ns += now_ns(watches) - watch->token_ns;
        count_step(watches, watch->token_ns);
        watch->token_ns = 0;
    }
    if (!queue_times(queue))
        return;
    uint64_t next_step = queue->spec->async ? 0 : worker->member.next_step;
    const struct arrival *before = &watches->now.last_asks[(next_step + 1) % 2];
    if (before->next_step + 1 == next_step && delays->asked_ns &&
        before->at_ns > delays->asked_ns) {
        uint64_t wait_ns = before->at_ns - delays->asked_ns;
        delays->held_ns = delays_slower_ns(before, delays, wait_ns);
        delays->crossing_ns = wait_ns - delays->held_ns;
        watch->held_for = *before;
    }
    delays->asked_ns = now_ns(watches);
    delays->own_ns = own_ns;
    arrival_note(&watches->now.last_asks[next_step % 2], worker->id, worker->session->name,
                 next_step, delays->asked_ns, own_ns);
}

Pb__Delays *watches_note_answer(struct watches *watches, struct worker *worker, bool last,
                                Pb__Delays *room)
{
    const struct queue *queue = watches->roster->queue;
    struct watch *watch = worker->watch;
    struct delays *delays = &watch->delays;
    if (last)
        close_step(watches);
    if (!queue_times(queue))
        return NULL;
    if (queue->spec->async) { /* whoever asked last has set this token free */
        watch->token_ns = last ? 0 : now_ns(watches);
        watch->held_for = watches->now.last_asks[0];
        delays->held_ns = watch->held_for.at_ns - delays->asked_ns;
    }
    delays->holding_ns = watch->counts.waited_ns - delays->told_waited_ns;
    delays->told_waited_ns = watch->counts.waited_ns;
    return delays_tell(delays, &watch->held_for, room);
}

void watches_note_going(struct watches *watches, struct worker *worker)
{
    const struct queue *queue = watches->roster->queue;
    watches->now.late += worker->watch->late;
    watches->now.rejected += worker->watch->rejected;
    watches->all_late += worker->watch->late;
    watches->all_rejected += worker->watch->rejected;
    if (!worker->enlisted || !queue)
        return;
    catch_up(watches);
    if (queue->rostered == (worker->member.first_step != NO_STEP))
        watches->now.opened_ns = 0; /* that step never ends */
}

void watch_note_rejected(struct watch *watch)
{
    watch->rejected++;
}

/* ---- What the lanes see */

static void raise_to(uint64_t *count, uint64_t value)
{
    *count = max_u64(*count, value);
}

/* Lanes see the same steps side by side, so the highest of their counts is the worker's. */
void watch_merge(void *context, const struct peer_report *peer)
{
    struct watch *watch = context;
    raise_to(&watch->late, peer->late_steps);
    raise_to(&watch->counts.steps, peer->counts.steps);
    raise_to(&watch->counts.waited_ns, peer->counts.waited_ns);
    raise_to(&watch->counts.timed_steps, peer->counts.timed_steps);
    raise_to(&watch->counts.step_ns, peer->counts.step_ns);
    raise_to(&watch->counts.probes, peer->counts.probes);
    raise_to(&watch->counts.stale_updates, peer->counts.stale_updates);
}

static void note_peer(void *roster, const struct peer_report *peer)
{
    const struct worker *worker = roster_find(roster, peer->worker);
    if (!worker)
        return;
    struct watch *watch = worker->watch;
    watch->mapped = peer->mapped;
    watch_merge(watch, peer);
    traffic_add(&watch->lanes_sum, peer->counts.traffic);
    if (peer->awaited) {
        watch->step = watch->awaited ? min_u64(watch->step, peer->step) : peer->step;
        watch->awaited = true;
    }
}

static void note_awaited(struct member *member, void *context UNUSED)
{
    worker_of(member)->watch->awaited = true;
    worker_of(member)->watch->step = member->tickets[0].token.step;
}

static void update(struct watch *watch, uint64_t issued_samples, uint64_t elapsed_ms)
{
    /* The sum falls short once a lane has lost the worker. */
    raise_to(&watch->counts.traffic.gradient_bytes, watch->lanes_sum.gradient_bytes);
    raise_to(&watch->counts.traffic.value_bytes, watch->lanes_sum.value_bytes);
    bool still = watch->awaited && watch->awaited_step == watch->step + 1;
    watch->awaited_ms = still ? watch->awaited_ms + elapsed_ms : 0;
    watch->awaited_step = watch->awaited ? watch->step + 1 : 0;
    if (elapsed_ms == 0)
        return;
    double rate = (double)(issued_samples - watch->counted_samples) * 1000 / (double)elapsed_ms;
    double weight =
        watch->counted_samples ? (double)elapsed_ms / ((double)elapsed_ms + RATE_WINDOW_MS) : 1;
    watch->samples_per_second += weight * (rate - watch->samples_per_second);
    watch->counted_samples = issued_samples;
}

void watches_update(struct watches *watches, uint64_t elapsed_ms)
{
    struct roster *roster = watches->roster;
    if (roster->trainers == 0)
        return;
    for (uint32_t i = 0; i < roster->count; i++) {
        roster->workers[i]->watch->awaited = false;
        roster->workers[i]->watch->lanes_sum = (struct traffic){0};
    }
    catch_up(watches);
    lanes_report(roster->generation->lanes, roster->count, note_peer, roster);
    if (roster->queue)
        queue_visit_awaited(roster->queue, note_awaited, NULL);
    for (uint32_t i = 0; i < roster->count; i++)
        update(roster->workers[i]->watch, roster->workers[i]->member.issued_samples, elapsed_ms);
}
