/* The calls of the training loop. None of them touches a channel. */
#include "libworker/core/client_state.h"

/* A loss scale may need 20 steps to come down. */
#define FATAL_BROKEN_STEPS 50
#define FATAL_BROKEN_LAST_STEPS 10

static const char *name_of(const struct client *client, uint32_t variable)
{
    return client->config.spec->variables[variable]->name;
}

static int fail_with(int code, struct error *error, const char *sentence)
{
    error_format(error, "%s", sentence);
    return code;
}

int steps_conclude(struct client *client, int result, int64_t variable, struct error *error)
{
    struct wait *wait = &client->wait;
    if (client->failure)
        return fail_with(client->failure, error, client->error.text);
    if (result != CLIENT_WAIT) {
        wait->active &= wait->variable != variable;
        if (!wait->active)
            spans_end(client, &wait->span);
        return result;
    }
    wait->several |= wait->active && wait->variable != variable;
    if (!wait->active) {
        wait->since_ms = wait->reminded_ms = client->now_ms;
        spans_begin(client, &wait->span, SPAN_WAIT, (uint32_t)variable);
    }
    wait->active = true;
    wait->variable = variable;
    return result;
}

static void turn_caller(struct client *client, int caller)
{
    client->config.host->needs_poll |= client->phase != PHASE_RUNNING || caller == CALLER_LEAVING;
    client->caller = caller;
}

int client_join(struct client *client, struct error *error)
{
    if (client->caller == CALLER_LEAVING)
        return fail_with(LW_EORDER, error, "this worker has left its job");
    turn_caller(client, client->joined ? CALLER_OUTSIDE : CALLER_BETWEEN);
    return steps_conclude(client, client->joined ? LW_OK : CLIENT_WAIT, -1, error);
}

/* ---- Ending a step */

static void ask(struct client *client)
{
    struct membership *member = &client->member;
    if (!member->asked && !member->has_last)
        member->asked = member->ask_due = client->config.host->needs_poll = true;
}

void steps_note_reach(struct client *client, uint64_t step, uint64_t position)
{
    point_raise(&client->point, step, position);
    point_raise(&client->plan.point, step, position); /* which becomes its point once it runs */
}

/* From now on the shards may hear of this step, so its token cannot be handed back. */
static void use_token(struct client *client)
{
    struct membership *member = &client->member;
    struct stage *stage = client_stage(client);
    client->contributed |= member->used > 0 && member->used != client->token.step + 1;
    stage->horizon = member->used = client->token.step + 1;
    stage->position = client->token.end_position;
    point_raise(&member->named, stage->horizon, stage->position);
    steps_note_reach(client, stage->horizon, stage->position);
}

/* A step ends only when all its values have come, pulled or not. That keeps every worker within a
 * step of the slowest chunk, and the frames of at most two steps on their way. */
static bool has_seen_values(struct client *client)
{
    if (client->pushed == client->pushable)
        return true;
    for (; client->ending_cursor < client->layout->variable_count; client->ending_cursor++) {
        const struct variable_state *variable = &client->variables[client->ending_cursor];
        if (variable->missing > 0 && variable->sent_stage != client->stage)
            return false;
    }
    return true;
}

/* Abstains from what was not pushed, by asking for its next value. */
static bool end_step(struct client *client)
{
    bool member = client->phase == PHASE_RUNNING;
    if (member && !has_seen_values(client))
        return false;
    if (member)
        use_token(client);
    if (client->pushed > 0 && !client->broken.now)
        client->broken.streak = 0;
    struct stage ended = *client_stage(client);
    client->stage++;
    if (member) {
        *client_stage(client) = ended;
        client_stage(client)->step = ended.horizon;
    }
    if (member && client->pushed < client->pushable)
        links_pull_unpushed(client);
    turn_caller(client, CALLER_BETWEEN);
    return true;
}

/* ---- Beginning one */

static void refresh(struct client *client)
{
    client->member.round++;
    links_pull_old(client, false);
}

/* Frozen values are fetched once, but lw_set_state() may change them while the job opens. A worker
 * that fetched them then, and has no token of those steps, fetches them again. */
static void settle_frozen(struct client *client, uint64_t step)
{
    struct membership *member = &client->member;
    uint64_t opening_steps = client_opening_steps(client);
    if (!member->frozen_settled && member->loaded_step <= opening_steps && step >= opening_steps)
        links_pull_frozen(client);
    member->frozen_settled = true;
}

static void take_token(struct client *client)
{
    struct membership *member = &client->member;
    const Pb__Token *token = &member->token;
    struct stage *stage = client_stage(client);
    bool skips = !client->config.spec->async && token->step != stage->step;
    member->asked = member->has_token = member->flush_told = false;
    client->token = *token;
    spans_end(client, &client->step_span);
    spans_begin(client, &client->step_span, SPAN_STEP, NO_VARIABLE);
    *stage = (struct stage){token->step, token->step, token->position, token->samples};
    point_raise(&member->named, stage->horizon, stage->position);
    settle_frozen(client, token->step);
    if (token->held)
        refresh(client);
    else if (skips)
        links_pull_old(client, false);
    client->stats.job_steps = (int64_t)max_u64((uint64_t)client->stats.job_steps, token->step + 1);
    client->stats.job_samples =
        (int64_t)max_u64((uint64_t)client->stats.job_samples, token->end_position);
    client->pushed = client->ending_cursor = 0;
    client->stale = client->broken.now = false;
    client->caller = CALLER_IN_STEP;
}

static void describe_token(const struct client *client, lw_token *token)
{
    const Pb__Token *held = &client->token;
    token->step = (int64_t)held->step;
    token->rank = (int)held->rank;
    token->world = (int)held->world;
    token->first_sample = (int64_t)held->first_sample;
    token->samples = (int64_t)held->samples;
    token->position = (int64_t)held->position;
    token->step_samples = (int64_t)held->step_samples;
    token->next_first_sample = (int64_t)held->next_first_sample;
    token->next_samples = (int64_t)held->next_samples;
    token->stride = (int64_t)held->stride;
    token->joins = client->stats.joins;
}

static int be_done(struct client *client)
{
    client->done = client->config.host->needs_poll = true;
    spans_end(client, &client->step_span);
    client->caller = CALLER_OUTSIDE;
    client->stats.job_steps = (int64_t)client->last.step;
    client->stats.job_samples = (int64_t)client->last.position;
    return LW_DONE;
}

/* The final values are exact, and have every worker's last gradient in them. */
static int fetch_final_values(struct client *client)
{
    struct membership *member = &client->member;
    const Pb__Job *spec = client->config.spec;
    if (!member->closing) {
        member->closing = member->exact = true;
        *client_stage(client) =
            (struct stage){client->last.step, client->last.step, client->last.position, 0};
        member->round += spec->async || spec->wire;
        links_pull_old(client, false);
        settle_frozen(client, MAX_COUNTER);
    }
    if (member->missing > 0)
        return CLIENT_WAIT;
    client->stale = false;
    return be_done(client);
}

static int observe(struct client *client)
{
    struct membership *member = &client->member;
    if (!member->refreshing) {
        if (client->token.world > 0 && (uint64_t)client->stats.job_steps == member->observed_steps)
            return CLIENT_WAIT;
        member->refreshing = true;
        member->observed_steps = (uint64_t)client->stats.job_steps;
        client->token = (Pb__Token){.world = 1, .position = (uint64_t)client->stats.job_samples};
        refresh(client);
        if (member->observed_steps > 1)
            settle_frozen(client, MAX_COUNTER);
    }
    if (member->missing > 0)
        return CLIENT_WAIT;
    member->refreshing = false;
    uint64_t oldest = UINT64_MAX;
    for (uint32_t i = 0; i < client->layout->chunk_count && !client->config.spec->async; i++)
        oldest = min_u64(oldest, client->chunks[i].version);
    client->token.step = oldest == UINT64_MAX ? member->observed_steps : oldest;
    client->caller = CALLER_OUTSIDE;
    return LW_OK;
}

static int await_token(struct client *client)
{
    struct membership *member = &client->member;
    ask(client);
    if (client->config.spec->async && member->missing == 0 && !member->flush_told)
        member->flush_told = member->flush_due = client->config.host->needs_poll = true;
    return CLIENT_WAIT;
}

static int next_step(struct client *client)
{
    if (client->done)
        return LW_DONE;
    do {
        if (client->caller == CALLER_IN_STEP && !end_step(client))
            return CLIENT_WAIT;
        turn_caller(client, CALLER_BETWEEN);
        if (client->phase == PHASE_CLOSED)
            return be_done(client);
        if (client->phase != PHASE_RUNNING)
            return CLIENT_WAIT;
        if (client->member.has_last)
            return fetch_final_values(client);
        if (client->config.observer)
            return observe(client);
        if (!client->member.has_token)
            return await_token(client);
        take_token(client);
    } while (client->token.samples == 0); /* the data ran out before this rank */
    return LW_OK;
}

/* The others are not to wait for this worker, so it leaves at once. */
static int give_up(struct client *client, struct error *error)
{
    if (!client->done && client->caller != CALLER_LEAVING) {
        client->hurried = true;
        turn_caller(client, CALLER_LEAVING);
    }
    client->broken.fatal = true;
    error_format(error,
                 "this worker's last %u steps, up to step %" PRIu64 ", were not finite; lower the "
                 "learning rate, or check the data",
                 client->broken.streak, client->broken.news.step);
    return LW_EBROKEN;
}

int client_next_step(struct client *client, lw_token *token, struct error *error)
{
    if (client->broken.fatal || client->broken.streak >= FATAL_BROKEN_STEPS)
        return give_up(client, error);
    if (client->caller == CALLER_LEAVING && !client->done)
        return fail_with(LW_EORDER, error,
                         "lw_next_step comes too late: this worker has left its job");
    int result = steps_conclude(client, client->failure ? LW_OK : next_step(client), -1, error);
    client->turn += result == LW_OK || result == LW_DONE;
    if (result == LW_DONE && client->broken.streak >= FATAL_BROKEN_LAST_STEPS)
        return give_up(client, error);
    if (result == LW_OK)
        describe_token(client, token);
    if (result == LW_DONE) {
        *token = (lw_token){.size = token->size,
                            .step = client->stats.job_steps,
                            .rank = (int)client->token.rank,
                            .world = (int)client->token.world,
                            .position = client->stats.job_samples,
                            .joins = client->stats.joins};
    }
    return result;
}

/* ---- Within a step */

void steps_note_late(struct client *client, uint64_t step)
{
    client->stats.late_steps += client->late_step != step + 1;
    client->late_step = step + 1;
}

/* A value that is newer than the token means that the step has closed without this worker. */
static int await_value(struct client *client, uint32_t variable)
{
    const struct extent *extent = &client->layout->variables[variable];
    if (client->variables[variable].missing > 0)
        return CLIENT_WAIT;
    if (client->caller != CALLER_IN_STEP || client->stale || client->config.spec->async ||
        client->config.spec->variables[variable]->kind == VARIABLE_FROZEN)
        return LW_OK;
    for (uint32_t i = 0; i < extent->chunk_count; i++)
        client->stale |= client->chunks[extent->first_chunk + i].version > client->token.step;
    if (client->stale)
        steps_note_late(client, client->token.step);
    return LW_OK;
}

bool steps_is_pushed(const struct client *client, uint32_t variable)
{
    return client->caller == CALLER_IN_STEP &&
           client->variables[variable].pushed_stage == client->stage;
}

int client_pull(struct client *client, uint32_t variable, struct error *error)
{
    if (steps_is_pushed(client, variable)) {
        error_format(error, "'%s' was pushed in this step; pull it after the next lw_next_step",
                     name_of(client, variable));
        return LW_EORDER;
    }
    if (client->caller == CALLER_BETWEEN && !client->failure)
        return fail_with(LW_EORDER, error,
                         "lw_next_step has not returned a token yet; call it again first");
    return steps_conclude(client, await_value(client, variable), variable, error);
}

bool client_is_ready(const struct client *client, uint32_t variable)
{
    return client->variables[variable].missing == 0 && !steps_is_pushed(client, variable) &&
           client->caller != CALLER_BETWEEN;
}

static int check_in_step(const struct client *client, struct error *error)
{
    if (client->config.observer)
        return fail_with(LW_EORDER, error, "an observer takes no part in steps");
    if (client->caller == CALLER_IN_STEP || client->failure)
        return LW_OK;
    return fail_with(LW_EORDER, error,
                     client->done || client->caller == CALLER_LEAVING
                         ? "there is no step: this worker's job is over"
                         : "there is no step; get a token from lw_next_step first");
}

int client_begin_push(struct client *client, uint32_t variable, struct error *error)
{
    if (client->config.spec->variables[variable]->kind == VARIABLE_FROZEN) {
        error_format(error, "'%s' is frozen, so it cannot be pushed", name_of(client, variable));
        return LW_EINVAL;
    }
    if (check_in_step(client, error) < 0)
        return LW_EORDER;
    if (steps_is_pushed(client, variable)) {
        error_format(error,
                     "'%s' was pushed in this step already; add its gradients before pushing",
                     name_of(client, variable));
        return LW_EORDER;
    }
    return steps_conclude(client, await_value(client, variable), variable, error);
}

/* `variable` may be -1. */
static void break_step(struct client *client, int64_t variable)
{
    struct breakage *broken = &client->broken;
    if (broken->now || client->stale)
        return;
    broken->now = broken->untold = client->config.host->needs_poll = true;
    broken->streak++;
    broken->news = (Pb__Broken)PB__BROKEN__INIT;
    broken->news.step = client->token.step;
    broken->news.variable = (uint32_t)(variable + 1);
    client->stats.rejected_steps++;
    if (variable >= 0)
        log_warning(client->log,
                    "the gradient of '%s' in step %" PRIu64
                    " is not finite, and was dropped with the rest of that step",
                    name_of(client, (uint32_t)variable), client->token.step);
}

int client_drop_step(struct client *client, struct error *error)
{
    if (check_in_step(client, error) < 0)
        return LW_EORDER;
    break_step(client, -1);
    return LW_OK;
}

void client_end_push(struct client *client, uint32_t variable, bool finite)
{
    struct variable_state *state = &client->variables[variable];
    if (client->caller != CALLER_IN_STEP || steps_is_pushed(client, variable))
        return; /* another thread came between the halves */
    state->pushed_stage = client->stage;
    if (!finite)
        break_step(client, variable);
    if (client->stale || client->broken.now || client->phase != PHASE_RUNNING)
        return;
    state->pushed_step = client->token.step;
    state->sent_stage = client->stage;
    state->rate = client->config.rates[client->config.spec->variables[variable]->group];
    use_token(client);
    links_push(client, variable);
    if (++client->pushed == client->pushable)
        ask(client);
}

int client_set_samples(struct client *client, uint64_t samples, struct error *error)
{
    if (check_in_step(client, error) < 0)
        return LW_EORDER;
    if (client->pushed > 0)
        return fail_with(LW_EORDER, error, "lw_set_samples must come before the step's first push");
    client_stage(client)->samples = samples;
    return LW_OK;
}

bool client_is_stale(const struct client *client)
{
    return client->stale;
}

/* ---- Leaving */

int client_leave(struct client *client, bool finished, struct error *error)
{
    if (client->caller != CALLER_LEAVING) {
        if (finished && !client->broken.fatal && client->broken.streak >= FATAL_BROKEN_LAST_STEPS &&
            (client->broken.now || client->pushed == 0))
            return give_up(client, error);
        if (finished && client->caller == CALLER_IN_STEP && client->pushed > 0 && !end_step(client))
            return steps_conclude(client, CLIENT_WAIT, -1, error);
        if (finished && client->joined && client->phase < PHASE_RUNNING)
            log_warning(client->log,
                        "this worker finishes while it is cut off, so the shards keep the job");
        client->finishing = finished;
    }
    client->hurried |= !finished;
    turn_caller(client, CALLER_LEAVING);
    int result =
        steps_conclude(client, client->phase == PHASE_CLOSED ? LW_OK : CLIENT_WAIT, -1, error);
    return result == LW_OK && finished ? results_judge(client, error) : result;
}

void client_stats(const struct client *client, lw_stats *stats)
{
    *stats = client->stats;
    stats->shards = (int)client->shards.count;
}
