#include "psd/psctl/resting.h"

#include <inttypes.h>

bool resting_is_so(const struct console *console)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        Pb__Phase phase = console_shard(console, i)->state->phase;
        if (phase == PB__PHASE__READY || phase == PB__PHASE__LOADING)
            return false;
    }
    return true;
}

static bool has(const Pb__State *state, struct part wanted, bool in_memory)
{
    for (size_t i = 0; i < state->n_parts; i++) {
        if (part_serves(part_from(state->parts[i]), wanted))
            return true;
    }
    return in_memory && state->phase == PB__PHASE__ENDED &&
           point_equal(point_from(state->point), wanted.point);
}

static bool all_have(const struct console *console, struct point point, bool in_memory)
{
    uint32_t count = console->shards.count;
    for (uint32_t i = 0; i < count; i++) {
        if (!has(console_shard(console, i)->state, part_at(point, i, count), in_memory))
            return false;
    }
    return true;
}

/* A state folder may hold the jobs of other sets of shards too, so of several this takes none. */
static int choose_job(const struct terminal *first, struct point *end, struct error *error)
{
    const Pb__State *state = first->state;
    *end = point_from(state->n_ended > 0 ? state->ended[0] : NULL);
    uint64_t newest = part_from(state->n_parts > 0 ? state->parts[0] : NULL).point.job;
    if (state->phase == PB__PHASE__ENDED || (newest && newest == end->job))
        return 0;
    if (!newest || end->job)
        return error_set(error, "%s runs no job, and has no checkpoint of %s",
                         first->remote.address.text, end->job ? "its last" : "one");
    *end = (struct point){.job = newest};
    for (size_t i = 0; i < state->n_parts && !first->remote.named; i++) {
        struct shell_word folder = remote_job_folder(&first->remote, newest);
        if (part_from(state->parts[i]).point.job != newest)
            return error_set(error,
                             "%s has run no job since it started, and has checkpoints of several. "
                             "For the newest, run there: psctl export FILE --from %s",
                             first->remote.address.text, folder.text);
    }
    if (!first->remote.named)
        log_warning(first->console->log,
                    "%s has run no job since it started; taking job %016" PRIx64
                    ", the only one in its user's state folder",
                    first->remote.address.text, newest);
    return 0;
}

int resting_find(const struct console *console, bool in_memory, struct point *point,
                 struct error *error)
{
    const struct terminal *first = console_shard(console, 0);
    struct point end;
    if (choose_job(first, &end, error) < 0)
        return -1;
    *point = all_have(console, end, in_memory) ? end : (struct point){0};
    for (uint32_t shard = 0; shard < console->shards.count && !point_equal(*point, end); shard++) {
        const Pb__State *state = console_shard(console, shard)->state;
        for (size_t i = 0; i < state->n_parts; i++) {
            struct point own = part_from(state->parts[i]).point;
            if (own.job == end.job && (!end.generation || own.step == end.step) &&
                (!point->job || point_before(*point, own)) && all_have(console, own, false))
                *point = own;
        }
    }
    if (point->job)
        return 0;
    struct shell_word folder = remote_job_folder(&first->remote, end.job);
    return error_set(error,
                     "the shards have no whole checkpoint of %s job %016" PRIx64
                     "; for any other of it, run: psctl export FILE --from %s",
                     end.generation ? "the end of" : "their", end.job, folder.text);
}
