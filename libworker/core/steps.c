#include "libworker/core/steps.h"

#include <inttypes.h>

/* A loss scale may need 20 steps to come down. */
#define FATAL_BROKEN_STEPS 50
#define FATAL_BROKEN_LAST_STEPS 10

#define OUT_OF_ORDER(...) (error_format(__VA_ARGS__), LW_EORDER)

static const Pb__Variable *variable_of(const struct steps *steps, uint32_t variable)
{
    return steps->config->spec->variables[variable];
}

static bool is_held(const struct steps *steps)
{
    return spec_is_held(steps->config->spec);
}

static void turn_caller(struct steps *steps, enum caller caller)
{
    steps->config->host->needs_poll |=
        steps->member->phase != PHASE_RUNNING || caller == CALLER_LEAVING;
    steps->caller = caller;
}

int steps_join(struct steps *steps, struct error *error)
{
    if (steps->caller == CALLER_LEAVING)
        return OUT_OF_ORDER(error, "this worker has left its job");
    turn_caller(steps, steps->member->joined ? CALLER_OUTSIDE : CALLER_BETWEEN);
    return steps->member->joined ? LW_OK : CLIENT_WAIT;
}

void steps_forget(struct steps *steps, bool missed_end)
{
    steps->stale |= !is_held(steps) && (missed_end || steps->caller == CALLER_IN_STEP);
    steps->frozen_settled = steps->closing = steps->electing = steps->refreshing = false;
    steps->observed_steps = 0;
    if (steps->member->phase == PHASE_CLOSED)
        span_end(steps->config->tracer, &steps->span, NULL);
}

/* ---- From step to step */

/* A step ends only when all its values have come, pulled or not. That keeps every worker within a
 * step of the slowest chunk, and the frames of at most two steps on their way. */
static bool has_seen_values(struct steps *steps)
{
    for (; steps->ending_cursor < steps->config->layout->variable_count; steps->ending_cursor++) {
        if (steps->chunks->missing_by_variable[steps->ending_cursor] > 0 &&
            steps->exchange->pushes[steps->ending_cursor].serial != steps->exchange->serial)
            return false;
    }
    return true;
}

static bool has_pushed_rows(const struct steps *steps)
{
    return steps->errands->pushed_serial == steps->exchange->serial;
}

static bool has_contributed(const struct steps *steps)
{
    return steps->pushed > 0 || steps->calls->weighed || has_pushed_rows(steps);
}

/* An averaged variable's value is none. */
static bool has_pushed_gradient(const struct steps *steps)
{
    bool found = has_pushed_rows(steps);
    for (uint32_t i = 0; !found && i < steps->config->spec->n_variables; i++)
        found = variable_of(steps, i)->kind == VARIABLE_TRAINED && steps_is_pushed(steps, i);
    return found;
}

/* With the anchor, the step's rows count, and so does its weight in the mean of all rows. */
static int push_anchor(struct steps *steps, struct error *error)
{
    if (!steps->config->spec->n_tables || !has_pushed_gradient(steps) ||
        steps_is_pushed(steps, steps_anchor(steps)))
        return LW_OK;
    int result = steps_begin_push(steps, steps_anchor(steps), error);
    if (result == LW_OK)
        steps_end_push(steps, steps_anchor(steps), true);
    return result;
}

static int end_step(struct steps *steps, struct error *error)
{
    int result = push_anchor(steps, error);
    if (result != LW_OK)
        return result;
    bool pushed_all = steps->pushed == steps->pushable;
    if (calls_awaited(steps->calls) ||
        (steps->member->phase == PHASE_RUNNING && !pushed_all && !has_seen_values(steps)))
        return CLIENT_WAIT;
    if (is_held(steps) && holding_end_step(steps->holding, error) < 0)
        return LW_EORDER;
    if (has_contributed(steps) && !steps->broken)
        steps->broken_streak = 0;
    errands_end_step(steps->errands);
    exchange_end_step(steps->exchange, pushed_all);
    turn_caller(steps, CALLER_BETWEEN);
    return LW_OK;
}

/* Frozen values are fetched once, but lw_set_state() may change them while the job opens. A worker
 * that fetched them then, and has no token of those steps, fetches them again. */
static void settle_frozen(struct steps *steps, uint64_t step)
{
    uint64_t opening = steps_opening(steps);
    if (!steps->frozen_settled && steps->member->loaded_step <= opening && step >= opening)
        chunks_pull_frozen(steps->chunks);
    steps->frozen_settled = true;
}

static void begin_step(struct steps *steps)
{
    const Pb__Token *token = &steps->requests->token;
    const lw_stats *stats = &steps->member->stats;
    requests_take_token(steps->requests);
    span_end(steps->config->tracer, &steps->span, NULL);
    span_begin(steps->config->tracer, &steps->span, SPAN_STEP, token->step, NO_VARIABLE);
    settle_frozen(steps, token->step);
    exchange_begin_step(steps->exchange);
    membership_note_progress(steps->member, max_u64((uint64_t)stats->job_steps, token->step + 1),
                             max_u64((uint64_t)stats->job_samples, token->end_position));
    steps->pushed = steps->ending_cursor = 0;
    steps->stale = steps->broken = false;
}

static int be_done(struct steps *steps)
{
    steps->done = steps->config->host->needs_poll = true;
    span_end(steps->config->tracer, &steps->span, NULL);
    steps->caller = CALLER_OUTSIDE;
    if (is_held(steps))
        steps->stale = !holding_conclude(steps->holding);
    membership_note_progress(steps->member, steps->requests->last.step,
                             steps->requests->last.position);
    return LW_DONE;
}

static int fetch_final_values(struct steps *steps)
{
    if (!steps->closing) {
        steps->closing = true;
        exchange_fetch_last(steps->exchange);
        settle_frozen(steps, MAX_COUNTER);
    }
    if (steps->chunks->missing > 0)
        return CLIENT_WAIT;
    steps->stale = false;
    return be_done(steps);
}

static int observe(struct steps *steps)
{
    const lw_stats *stats = &steps->member->stats;
    const Pb__Token *token = &steps->requests->token;
    if (!steps->refreshing) {
        if (token->world > 0 && (uint64_t)stats->job_steps == steps->observed_steps)
            return CLIENT_WAIT;
        steps->refreshing = true;
        steps->observed_steps = (uint64_t)stats->job_steps;
        requests_observe(steps->requests, 0, (uint64_t)stats->job_samples);
        exchange_refresh(steps->exchange);
        if (steps->observed_steps > 1)
            settle_frozen(steps, MAX_COUNTER);
    }
    if (steps->chunks->missing > 0)
        return CLIENT_WAIT;
    steps->refreshing = false;
    uint64_t oldest = UINT64_MAX;
    for (uint32_t i = 0; i < steps->config->layout->chunk_count && !steps->config->spec->async; i++)
        oldest = min_u64(oldest, steps->chunks->states[i].version);
    requests_observe(steps->requests, oldest == UINT64_MAX ? steps->observed_steps : oldest,
                     token->position);
    steps->caller = CALLER_OUTSIDE;
    return LW_OK;
}

static int elect(struct steps *steps)
{
    int result = holding_elect(steps->holding);
    steps->electing = result == CLIENT_WAIT;
    if (result != LW_OK)
        return CLIENT_WAIT;
    steps->caller = CALLER_IN_STEP;
    return LW_OK;
}

static int advance(struct steps *steps, struct error *error)
{
    struct requests *requests = steps->requests;
    do {
        int result = steps->caller == CALLER_IN_STEP ? end_step(steps, error) : LW_OK;
        if (result != LW_OK)
            return result;
        turn_caller(steps, CALLER_BETWEEN);
        if (steps->member->phase != PHASE_RUNNING || steps->holding->now.rewind_due)
            return steps->member->phase == PHASE_CLOSED ? be_done(steps) : CLIENT_WAIT;
        if (steps->electing)
            return elect(steps);
        if (requests->now.has_last)
            return fetch_final_values(steps);
        if (steps->config->observer)
            return observe(steps);
        if (!requests->now.has_next) {
            requests_ask(requests, (steps->config->spec->async || requests->now.halts) &&
                                       steps->chunks->missing == 0);
            return CLIENT_WAIT;
        }
        begin_step(steps);
        if (is_held(steps)) {
            holding_begin_step(steps->holding);
            return elect(steps);
        }
        steps->caller = CALLER_IN_STEP;
    } while (requests->token.samples == 0); /* the data ran out before this rank */
    return LW_OK;
}

/* The others are not to wait for this worker, so it leaves at once, unless it has a state to store.
 */
static int give_up(struct steps *steps, struct error *error)
{
    if (!steps->done && steps->caller != CALLER_LEAVING && !is_held(steps)) {
        steps->hurried = true;
        turn_caller(steps, CALLER_LEAVING);
    }
    steps->gave_up = true;
    error_format(error,
                 "this worker's last %u steps, up to step %" PRIu64 ", were not finite; lower the "
                 "learning rate, or check the data",
                 steps->broken_streak, steps->requests->broken.step);
    return LW_EBROKEN;
}

static void describe_token(const struct steps *steps, lw_token *token)
{
    const Pb__Token *held = &steps->requests->token;
    const lw_stats *stats = &steps->member->stats;
    *token = (lw_token){.size = token->size,
                        .step = steps->done ? stats->job_steps : (int64_t)held->step,
                        .rank = (int)held->rank,
                        .world = (int)held->world,
                        .position = steps->done ? stats->job_samples : (int64_t)held->position,
                        .joins = stats->joins,
                        .donor = is_held(steps) ? steps->holding->donor : -1,
                        .needs_state = steps->holding->needs_state,
                        .restored = steps->holding->restores};
    token->store = is_held(steps) &&
                   (steps->done ? steps->requests->store_last && !steps->stale : held->store);
    if (steps->done)
        return;
    token->first_sample = (int64_t)held->first_sample;
    token->samples = (int64_t)held->samples;
    token->step_samples = (int64_t)held->step_samples;
    token->next_first_sample = (int64_t)held->next_first_sample;
    token->next_samples = (int64_t)held->next_samples;
    token->stride = (int64_t)held->stride;
}

int steps_next(struct steps *steps, lw_token *token, struct error *error)
{
    if (steps->member->failure)
        return steps->member->failure;
    if (steps->gave_up || steps->broken_streak >= FATAL_BROKEN_STEPS)
        return give_up(steps, error);
    if (steps->caller == CALLER_LEAVING && !steps->done)
        return OUT_OF_ORDER(error, "lw_next_step comes too late: this worker has left its job");
    if (steps->config->seat.world)
        return OUT_OF_ORDER(error, "fixed ranks have collectives, and no steps");
    int result = steps->done ? LW_DONE : advance(steps, error);
    if (result == CLIENT_WAIT || result < 0)
        return result;
    steps->turn++;
    errands_turn(steps->errands);
    if (result == LW_DONE && steps->broken_streak >= FATAL_BROKEN_LAST_STEPS)
        return give_up(steps, error);
    describe_token(steps, token);
    return result;
}

int steps_leave(struct steps *steps, enum farewell farewell, struct error *error)
{
    const struct membership *member = steps->member;
    if (farewell == FAREWELL_FINISH && steps->caller != CALLER_LEAVING) {
        if (!steps->gave_up && steps->broken_streak >= FATAL_BROKEN_LAST_STEPS &&
            (steps->broken || !has_contributed(steps)))
            return give_up(steps, error);
        int result = steps->caller == CALLER_IN_STEP && has_contributed(steps)
                         ? end_step(steps, error)
                         : LW_OK;
        if (result != LW_OK)
            return result;
        if (member->joined && member->phase < PHASE_RUNNING && !steps->config->seat.world)
            log_warning(steps->config->log,
                        "this worker finishes while it is cut off, so the shards keep the job");
        steps->finishing = true;
    }
    if (farewell == FAREWELL_LEAVE && steps->caller != CALLER_LEAVING &&
        member->phase < PHASE_RUNNING && steps->holding->step > 0)
        log_warning(steps->config->log,
                    "this worker leaves while it is cut off, so the shards do not get its state");
    steps->hurried |= farewell == FAREWELL_HURRY;
    turn_caller(steps, CALLER_LEAVING);
    return member->phase == PHASE_CLOSED ? LW_OK : CLIENT_WAIT;
}

/* ---- Within a step */

/* A value that is newer than the token means that the step has closed without this worker. */
static int await_value(struct steps *steps, uint32_t variable)
{
    const struct extent *extent = &steps->config->layout->variables[variable];
    uint64_t step = steps->requests->token.step;
    if (steps->chunks->missing_by_variable[variable] > 0)
        return CLIENT_WAIT;
    if (steps->caller != CALLER_IN_STEP || steps->stale || steps->config->spec->async ||
        variable_of(steps, variable)->kind == VARIABLE_FROZEN)
        return LW_OK;
    for (uint32_t i = 0; i < extent->chunk_count; i++)
        steps->stale |= steps->chunks->states[extent->first_chunk + i].version > step;
    if (steps->stale)
        exchange_note_late(steps->exchange, step);
    return LW_OK;
}

void steps_note_rows(struct steps *steps, uint64_t newest_step)
{
    uint64_t step = steps->requests->token.step;
    if (steps->caller != CALLER_IN_STEP || steps->stale || steps->config->spec->async ||
        newest_step <= step || steps_is_pushed(steps, steps_anchor(steps)))
        return;
    steps->stale = true;
    exchange_note_late(steps->exchange, step);
}

int steps_pull(struct steps *steps, uint32_t variable, struct error *error)
{
    if (steps_is_pushed(steps, variable))
        return OUT_OF_ORDER(error,
                            "'%s' was pushed in this step; pull it after the next lw_next_step",
                            variable_of(steps, variable)->name);
    if (steps->caller == CALLER_BETWEEN)
        return OUT_OF_ORDER(error,
                            "lw_next_step has not returned a token yet; call it again first");
    return await_value(steps, variable);
}

static int check_in_step(const struct steps *steps, struct error *error)
{
    if (steps->config->observer)
        return OUT_OF_ORDER(error, "an observer takes no part in steps");
    if (steps->caller == CALLER_IN_STEP || steps->member->failure)
        return LW_OK;
    if (steps->done || steps->caller == CALLER_LEAVING)
        return OUT_OF_ORDER(error, "there is no step: this worker's job is over");
    return OUT_OF_ORDER(error, "there is no step; get a token from lw_next_step first");
}

int steps_allow_call(const struct steps *steps, struct error *error)
{
    if (!steps->config->seat.world)
        return check_in_step(steps, error);
    return steps->caller == CALLER_LEAVING ? OUT_OF_ORDER(error, "this rank has left") : LW_OK;
}

int steps_begin_push(struct steps *steps, uint32_t variable, struct error *error)
{
    const char *name = variable_of(steps, variable)->name;
    if (variable_of(steps, variable)->kind == VARIABLE_FROZEN)
        return error_set(error, "'%s' is frozen, so it cannot be pushed", name);
    if (check_in_step(steps, error) < 0)
        return LW_EORDER;
    if (steps_is_pushed(steps, variable))
        return OUT_OF_ORDER(
            error, "'%s' was pushed in this step already; add its gradients before pushing", name);
    return await_value(steps, variable);
}

void steps_break(struct steps *steps, int64_t variable)
{
    if (steps->broken || steps->stale)
        return;
    steps->broken = true;
    steps->broken_streak++;
    steps->broken_steps++;
    requests_note_broken(steps->requests, variable);
    if (variable >= 0)
        log_warning(steps->config->log,
                    "the gradient of '%s' in step %" PRIu64
                    " is not finite, and was dropped with the rest of that step",
                    spec_name(steps->config->spec, (size_t)variable), steps->requests->token.step);
}

int steps_drop(struct steps *steps, struct error *error)
{
    if (check_in_step(steps, error) < 0)
        return LW_EORDER;
    steps_break(steps, -1);
    return LW_OK;
}

void steps_end_push(struct steps *steps, uint32_t variable, bool finite)
{
    if (steps->caller != CALLER_IN_STEP || steps_is_pushed(steps, variable))
        return; /* another thread came between the halves */
    steps->pushed_serials[variable] = steps->exchange->serial;
    if (!finite)
        steps_break(steps, variable);
    if (steps->stale || steps->broken || steps->member->phase != PHASE_RUNNING)
        return;
    exchange_push(steps->exchange, variable);
    if (++steps->pushed == steps->pushable)
        requests_ask(steps->requests, false);
}

int steps_set_samples(struct steps *steps, uint64_t samples, struct error *error)
{
    if (check_in_step(steps, error) < 0)
        return LW_EORDER;
    if (steps->pushed > 0)
        return OUT_OF_ORDER(error, "lw_set_samples must come before the step's first push");
    exchange_set_samples(steps->exchange, samples);
    calls_set_weight(steps->calls, samples);
    return LW_OK;
}
