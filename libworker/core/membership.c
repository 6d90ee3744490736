#include "libworker/core/membership.h"

#include <inttypes.h>

void membership_enter(struct membership *member, enum phase phase)
{
    member->phase = phase;
    member->config->host->progressed = true;
    member->config->host->in_job = phase == PHASE_RUNNING;
    if (phase == PHASE_CONNECTING && !member->join_span.begin_ns)
        span_begin(member->config->tracer, &member->join_span, SPAN_JOIN, 0, NO_VARIABLE);
    if (phase >= PHASE_RUNNING)
        span_end(member->config->tracer, &member->join_span, NULL);
}

static struct reach *arena_reach(const struct membership *member)
{
    return reach_of(member->config->values, member->config->layout->arena_bytes);
}

void membership_begin(struct membership *member, uint64_t stamp, uint32_t worker,
                      struct point entry)
{
    member->stamp = stamp;
    member->worker = worker;
    member->entry = entry;
    member->loaded_step = entry.step;
    if (member->point.job != entry.job) {
        member->point = entry;
        member->has_values = false;
    }
    member->point.generation = entry.generation;
    *arena_reach(member) = (struct reach){0, 0};
}

void membership_run(struct membership *member, uint32_t shared_shards)
{
    struct tracer *tracer = member->config->tracer;
    if (member->joined)
        log_line(member->config->log,
                 member->worker == member->former.worker &&
                         member->entry.generation != member->former.generation &&
                         member->former.rested
                     ? LOG_DEBUG
                     : LOG_INFO,
                 "back in the job at step %" PRIu64 ", as worker %u", member->entry.step,
                 member->worker);
    member->joined = member->has_values = true;
    member->point = member->entry;
    member->stats.joins++;
    member->stats.shared_shards = (int)shared_shards;
    membership_note_progress(member, member->point.step, member->point.position);
    if (tracer)
        tracer->joined(tracer, member->worker, member->point);
    membership_enter(member, PHASE_RUNNING);
}

/* A shard that is frozen or slow may still hold grants, and a closed socket the pages of a
 * gradient, so the arenas move out of their reach before the caller gets them back. */
void membership_end(struct membership *member, bool grants_open, uint64_t rested)
{
    struct client_host *host = member->config->host;
    if (grants_open && host->renew_arenas(host, &member->error) < 0)
        member->failure = LW_ESYSTEM;
    const struct reach *reach = arena_reach(member);
    if (member->worker && (reach->horizon | reach->position) < MAX_COUNTER)
        membership_note_reach(member, reach->horizon, reach->position);
    if (member->phase == PHASE_RUNNING)
        member->former =
            (struct former){member->worker, member->point.generation, rested, member->stamp};
    else if (member->worker)
        member->former.rested = 0;
    member->stamp = member->worker = 0;
}

void membership_fail(struct membership *member, int code, const char *reason)
{
    error_format(&member->error, "%s", reason);
    member->failure = code;
}

void membership_note_reach(struct membership *member, uint64_t step, uint64_t position)
{
    point_raise(&member->point, step, position);
    point_raise(&member->entry, step, position);
}

void membership_note_progress(struct membership *member, uint64_t steps, uint64_t samples)
{
    member->stats.job_steps = (int64_t)steps;
    member->stats.job_samples = (int64_t)samples;
}
