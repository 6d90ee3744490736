#include "libworker/core/holding.h"

#include <string.h>

#define LAST_BALLOT_STEP (INT64_MAX / MAX_WORKERS / 2 - 1)

struct point holding_point(const struct holding *holding)
{
    struct point point = holding->member->point;
    return (struct point){point.job, point.generation, holding->step, holding->position};
}

static bool has_fetched(const struct holding *holding)
{
    return holding->fetched.count > 0 && holding->fetched.point.job == holding->member->point.job &&
           holding->fetched.point.step > holding->step;
}

static uint64_t newest_step(const struct holding *holding)
{
    return has_fetched(holding) ? holding->fetched.point.step : holding->step;
}

struct point holding_newest_point(const struct holding *holding)
{
    struct point point = holding_point(holding), fetched = holding->fetched.point;
    return has_fetched(holding)
               ? (struct point){point.job, point.generation, fetched.step, fetched.position}
               : point;
}

void holding_keep_fetched(struct holding *holding, struct point point, struct origin origin)
{
    if (holding->seeds->fetched.count == 0)
        return;
    stored_parts_free(&holding->fetched);
    holding->fetched = seeds_take_fetched(holding->seeds);
    holding->fetched.point = point;
    holding->fetched_for = origin;
}

void holding_confirm(struct holding *holding, struct origin origin)
{
    *(has_fetched(holding) ? &holding->fetched_for : &holding->origin) = origin;
}

bool holding_has_made(const struct holding *holding, uint64_t stamp, uint64_t step)
{
    return holding->origin.stamp == stamp && holding->step == step && step > 0 &&
           !has_fetched(holding);
}

void holding_follow_move(struct holding *holding, struct origin origin)
{
    holding->now.has_moved = true;
    holding->origin = origin;
}

static struct origin newest_origin(const struct holding *holding)
{
    return has_fetched(holding) ? holding->fetched_for : holding->origin;
}

static void confirm_here(struct holding *holding)
{
    holding->origin = (struct origin){holding->member->stamp, holding->member->point.generation};
}

void holding_forget(struct holding *holding)
{
    holding->now = (struct term){0};
}

/* ---- Steps */

int holding_rewind(struct holding *holding, uint64_t step)
{
    holding->rewound_stamp = holding->member->stamp;
    holding->wanted_step = step;
    holding->now.rewind_due = holding->config->host->needs_poll = true;
    return LW_ELOST;
}

void holding_begin_step(struct holding *holding)
{
    const Pb__Token *token = &holding->requests->token;
    uint64_t step = min_u64(newest_step(holding), LAST_BALLOT_STEP);
    bool own = newest_origin(holding).stamp == holding->member->stamp && step > 0;
    struct order order = {CALL_ALL_REDUCE,
                          .type = ELEMENT_I64,
                          .reduction = REDUCE_MAX,
                          .in = &holding->now.ballot,
                          .out = &holding->now.ballot,
                          .count = 1};
    struct error ignored;
    calls_begin_step(holding->calls);
    holding->now.ballot =
        (int64_t)((2 * step + own) * MAX_WORKERS + (MAX_WORKERS - 1 - token->rank));
    holding->now.election = token->newcomers ? calls_begin(holding->calls, &order, &ignored) : 0;
}

int holding_elect(struct holding *holding)
{
    const Pb__Token *token = &holding->requests->token;
    struct term *now = &holding->now;
    struct error ignored;
    int result = now->election > 0 ? calls_result(holding->calls, now->election, true, &ignored)
                                   : (int)now->election;
    if (result == CLIENT_WAIT)
        return result;
    now->election = 0;
    uint64_t step = (uint64_t)now->ballot / MAX_WORKERS / 2;
    uint32_t winner = MAX_WORKERS - 1 - (uint32_t)((uint64_t)now->ballot % MAX_WORKERS);
    bool own = (uint64_t)now->ballot / MAX_WORKERS % 2 || step == 0; /* any initial state will do */
    if (result < 0 || step != token->step || !own || winner >= token->world)
        return holding_rewind(holding, step);
    holding->donor = token->newcomers && token->world > 1 ? (int)winner : -1;
    now->has_served |= now->has_moved && holding->step == token->step;
    holding->needs_state = winner != token->rank && !now->has_served;
    holding->restores = winner == token->rank && has_fetched(holding);
    now->has_served = true;
    if (!holding->needs_state && !holding->restores)
        confirm_here(holding);
    calls_set_donor(holding->calls, holding->needs_state ? holding->donor : -1);
    return LW_OK;
}

int holding_end_step(struct holding *holding, struct error *error)
{
    const Pb__Token *token = &holding->requests->token;
    if (holding->calls->spoilt) {
        /* Its donor has gone, so it comes anew. */
        holding->now.rewind_due = holding->member->phase == PHASE_RUNNING;
        holding->config->host->needs_poll = true;
    } else if (holding->needs_state || holding->restores) {
        error_format(error,
                     "this worker has not taken over the job's state; call lw_hold when it has");
        return LW_EORDER;
    } else {
        holding->step = token->step + 1;
        holding->position = token->end_position;
    }
    holding->donor = -1;
    holding->needs_state = holding->restores = false;
    return LW_OK;
}

bool holding_has_end(const struct holding *holding, struct point end)
{
    return newest_step(holding) == end.step && newest_origin(holding).generation == end.generation;
}

bool holding_conclude(struct holding *holding)
{
    bool has_last = holding_has_end(holding, holding->requests->last);
    holding->donor = -1;
    holding->needs_state = false;
    holding->restores = has_last && has_fetched(holding);
    return has_last;
}

/* ---- Taking over */

int64_t holding_load(const struct holding *holding, int64_t variable, void *to, struct error *error)
{
    if (!holding->restores) {
        error_format(error, "there is nothing to load: that takes a token with `restored` set, and "
                            "comes before lw_hold");
        return LW_EORDER;
    }
    const struct layout *layout = &holding->fetched.parts[0]->layout;
    uint32_t number =
        variable == LW_REST ? (uint32_t)holding->config->spec->n_variables : (uint32_t)variable;
    if (number >= layout->variable_count)
        return 0;
    const struct extent *extent = &layout->variables[number];
    for (uint32_t i = 0; to && i < extent->chunk_count; i++) {
        const struct chunk *chunk = &layout->chunks[extent->first_chunk + i];
        memcpy((char *)to + (chunk->offset - extent->offset) * sizeof(float),
               tensors_chunk(holding->fetched.parts[chunk->shard], chunk, 0),
               chunk->count * sizeof(float));
    }
    return (int64_t)(extent->count * sizeof(float));
}

int holding_take(struct holding *holding, struct error *error)
{
    const Pb__Token *token = &holding->requests->token;
    if (!holding->needs_state && !holding->restores) {
        error_format(error,
                     "lw_hold takes a token with `needs_state` or `restored` set, and comes once");
        return LW_EORDER;
    }
    holding->step = holding->restores ? holding->fetched.point.step : token->step;
    holding->position = holding->restores ? holding->fetched.point.position : token->position;
    holding->needs_state = holding->restores = false;
    confirm_here(holding);
    calls_set_donor(holding->calls, -1);
    stored_parts_free(&holding->fetched);
    return LW_OK;
}
