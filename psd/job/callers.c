#include "psd/job/callers.h"

#include <string.h>

#define DEADLOCK_MS 4000
#define NAMED_RANKS 4

static bool takes_part(const struct worker *worker)
{
    return worker->seat.world || (worker->enlisted && worker->member.first_step != NO_STEP);
}

struct callers callers_survey(const struct roster *roster)
{
    struct callers callers = {.all_in_calls = true};
    for (uint32_t i = 0; roster->queue && i < roster->count; i++) {
        const struct worker *worker = roster->workers[i];
        const struct calling *calling = &worker->session->calling;
        callers.all_in_calls &= calling->open || !takes_part(worker);
        if (calling->stalled_ms >
            (callers.stalled ? callers.stalled->session->calling.stalled_ms : 0))
            callers.stalled = worker;
    }
    return callers;
}

uint64_t callers_blame_ms(struct callers callers, const struct worker *worker)
{
    if (!callers.stalled || !takes_part(worker) ||
        worker->seat.world != callers.stalled->seat.world)
        return 0;
    const struct calling *own = &worker->session->calling,
                         *stalled = &callers.stalled->session->calling;
    bool elsewhere = callers.all_in_calls ? strcmp(own->text, stalled->text) != 0 : !own->open;
    return elsewhere ? stalled->stalled_ms : 0;
}

uint32_t callers_missing(const struct roster *roster)
{
    const struct worker *oldest = roster->count > 0 ? roster->workers[0] : NULL;
    uint32_t present = 0;
    if (!oldest || !oldest->seat.world || oldest->bereft)
        return 0;
    for (uint32_t i = 0; i < roster->count; i++)
        present += roster->workers[i]->seat.world == oldest->seat.world;
    return oldest->seat.size - (uint32_t)min_u64(present, oldest->seat.size);
}

/* A rank counts only while it is heard from, and has the thread that joined waiting in the call. */
static bool is_stuck(const struct worker *worker, uint32_t timeout_ms)
{
    const struct session *session = worker->session;
    return session->calling.blocked && session->calling.stalled_ms >= DEADLOCK_MS &&
           session->channel && session->channel->silent_ms <= heartbeat_ms(timeout_ms);
}

uint64_t callers_find_deadlock(const struct roster *roster, struct error *reason)
{
    const struct worker *first = callers_survey(roster).stalled;
    uint32_t stuck = 0, others = 0;
    bool all_stuck = true;
    if (!first || !first->seat.world)
        return 0;
    error_format(reason, "the ranks wait for each other: rank %u is in %s", first->seat.rank,
                 first->session->calling.text);
    for (uint32_t i = 0; i < roster->count; i++) {
        const struct worker *worker = roster->workers[i];
        const char *text = worker->session->calling.text;
        if (worker->seat.world != first->seat.world)
            continue;
        all_stuck &= is_stuck(worker, roster->env->config->timeout_ms);
        stuck++;
        if (strcmp(text, first->session->calling.text) != 0 && ++others < NAMED_RANKS)
            error_append(reason, "; rank %u is in %s", worker->seat.rank, text);
    }
    return stuck + first->session->calling.departures >= first->seat.size && all_stuck && others > 0
               ? first->seat.world
               : 0;
}
