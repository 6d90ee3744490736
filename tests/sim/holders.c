/* The training loop of a worker that holds the job's variables. It does what libworker.h asks of
 * one, and has states.c check all that it is given. */
#include "libworker/core/client_state.h"
#include "tests/sim/loops.h"
#include "tests/sim/sets/sets.h"

#define MOST_ELEMENTS 300

struct holder {
    struct loop loop;
    enum {
        JOINING,
        STEPPING,
        RECEIVING, /* or giving, the donor's state */
        STORING,
        CALLING,
        WAITING,
        LEAVING,
        PARTING,
    } doing;
    struct state *state;
    bool updated; /* in this step, so that it may not leave before the next call */
    bool done, final;
    bool late; /* it came after the end, so nothing was entrusted to it */
    enum farewell farewell;
    bool has_left;
    uint32_t steps;

    lw_token token;
    uint64_t stamp, job;
    struct round *round;
    uint32_t share, begun, awaited;
    int64_t ids[SIM_STEP_CALLS];
    uint64_t outcome;
    bool lost;
    uint8_t bytes[SIM_STATE_BYTES];
    float in[SIM_STEP_CALLS][MOST_ELEMENTS], out[SIM_STEP_CALLS][MOST_ELEMENTS];
};

/* A failure takes the place of an id, as in lw_wait(). */
static void begin_call(struct holder *holder, struct order order, struct error *error)
{
    struct seat seat = {0};
    int64_t id = client_begin_call(holder->loop.client, &order, &seat, error);
    require(id > 0 || id == LW_ELOST || holder->loop.client->member.failure, "%s cannot call: %s",
            holder->loop.name, error->text);
    if (id > 0 && seat.size == 1 && order.in != order.out)
        memcpy(order.out, order.in, (size_t)order.count * element_bytes(order.type));
    holder->ids[holder->begun++] = id;
}

static int await_call(struct holder *holder, struct error *error)
{
    int64_t id = holder->ids[holder->awaited];
    int result = id < 0 ? (int)id : client_await_call(holder->loop.client, id, true, error);
    holder->awaited += result != CLIENT_WAIT;
    holder->lost |= result == LW_ELOST;
    require(result != LW_ELOST || focus->harmed || focus->left_early,
            "a call of %s is lost without a fault", holder->loop.name);
    return result;
}

static int store(struct holder *holder, struct error *error)
{
    int result = client_await_upload(holder->loop.client, error);
    if (result == LW_OK)
        client_begin_upload(
            holder->loop.client,
            state_upload(holder->state, holder->loop.client->controls.shards.count));
    return result;
}

/* ---- The start of a step */

static int take_over(struct holder *holder, struct error *error)
{
    holder->state = state_read(holder->bytes, holder->loop.name);
    return client_hold(holder->loop.client, error);
}

static int restore(struct holder *holder, struct error *error)
{
    memset(holder->bytes, 0, sizeof holder->bytes);
    for (int i = LW_REST; i < (int)focus->spec.n_variables; i++) {
        size_t offset = i == LW_REST ? 0 : state_offset((uint32_t)i);
        int64_t size = client_load(holder->loop.client, i, NULL, error);
        if (size < 0 || (uint64_t)size > state_offset((uint32_t)(i + 1)) - offset)
            return error_set(error, "variable %d has %" PRId64 " bytes to load", i, size);
        client_load(holder->loop.client, i, holder->bytes + offset, error);
    }
    sim_cases[CASE_LOADED]++;
    return take_over(holder, error);
}

static void begin_receiving(struct holder *holder, struct error *error)
{
    const lw_token *token = &holder->token;
    size_t size = state_write(holder->state, holder->bytes), cut = size / 3;
    bool wants = token->needs_state || token->donor == token->rank;
    if (token->needs_state)
        memset(holder->bytes, 0, size);
    for (size_t i = 0; i < 2; i++) {
        uint8_t *data = wants ? holder->bytes + i * cut : NULL;
        begin_call(holder,
                   (struct order){CALL_BROADCAST, .type = ELEMENT_U8, .root = token->donor,
                                  .in = data, .out = data,
                                  .count = (int64_t)(i ? size - cut : cut)},
                   error);
    }
}

static int next_step(struct holder *holder, struct error *error)
{
    struct client *client = holder->loop.client;
    lw_token *token = &holder->token;
    holder->updated = false;
    int result = client_next_step(client, token, error);
    if (result != LW_OK && result != LW_DONE)
        return result;
    trace("%s (worker %u) %s %" PRId64 ", rank %d of %d, samples %" PRId64 "+%" PRId64
          ", donor %d%s%s%s; it holds step %" PRIu64,
          holder->loop.name, client->member.worker, result == LW_DONE ? "is done at" : "has step",
          token->step, token->rank, token->world, token->first_sample, token->samples, token->donor,
          token->restored ? ", restored" : "", token->needs_state ? ", needs state" : "",
          token->store ? ", store" : "", holder->state->step);
    holder->done = result == LW_DONE;
    holder->late = !client->member.worker && holder->steps == 0;
    focus->ended |= holder->done;
    const struct epoch *ended = holder->done ? model_epoch_of(client->requests.last) : NULL;
    holder->stamp = client->member.stamp || !ended ? client->member.stamp : ended->stamp;
    holder->job = client->member.point.job;
    if (world.sets) {
        lineage_note_turn(client,
                          &(struct turn){model_epoch(client->member.stamp), .token = *token}, NULL);
        focus->counted |= token->step > 0;
    }
    holder->begun = holder->awaited = 0;
    holder->lost = false;
    require(holder->done || holder->state->step <= (uint64_t)token->step,
            "the job goes on from step %" PRId64 ", though %s has a newer state", token->step,
            holder->loop.name);
    require(focus->harmed || focus->left_early || token->joins == 1,
            "%s joins again without a fault", holder->loop.name);
    if (token->restored && restore(holder, error) < 0)
        return LW_EORDER;
    if (token->donor >= 0)
        begin_receiving(holder, error);
    holder->doing = RECEIVING;
    return LW_OK;
}

static int receive_state(struct holder *holder, struct error *error)
{
    if (holder->awaited < holder->begun) {
        int result = await_call(holder, error);
        return result == LW_ELOST ? LW_OK : result;
    }
    bool stale = client_is_stale(holder->loop.client);
    require(!holder->lost || stale || !holder->token.needs_state,
            "%s goes on with a step that has lost its donor", holder->loop.name);
    sim_cases[CASE_DONOR_LOST] += holder->lost;
    focus->orphaned |= holder->lost && holder->token.needs_state;
    holder->doing = !stale ? STORING : holder->done ? LEAVING : STEPPING;
    require(!stale || !holder->done || focus->harmed || focus->left_early || holder->steps == 0,
            "%s lacks the final state without a fault", holder->loop.name);
    holder->final = holder->done && !stale;
    if (holder->final)
        state_check_final(holder->state, holder->stamp, holder->loop.client->requests.last);
    sim_cases[CASE_DONATED] += !stale && holder->token.needs_state;
    return !stale && holder->token.needs_state ? take_over(holder, error) : LW_OK;
}

/* ---- Its calls: a mean, and by the step's number a broadcast and a sum or a barrier */

static int64_t count_of(const struct holder *holder, uint32_t call)
{
    uint64_t key = world.seed + call + SIM_STEP_CALLS * (uint64_t)holder->token.step;
    return (int64_t)(1 + random_next(&key) % (call == 0 && world.seed % 3 ? MOST_ELEMENTS : 20));
}

static int make_calls(struct holder *holder, struct error *error)
{
    const lw_token *token = &holder->token;
    uint32_t call = holder->begun;
    float *in = holder->in[call], *out = call == 1 ? in : holder->out[call];
    struct order order = {CALL_ALL_REDUCE, .in = in, .out = out, .count = count_of(holder, call)};
    if (call == 0) {
        uint32_t weight =
            one_in(8) && token->world > 1 ? (uint32_t)below(7) : (uint32_t)token->samples;
        if (weight != token->samples && client_set_samples(holder->loop.client, weight, error) < 0)
            return LW_EORDER;
        sim_cases[CASE_NO_SAMPLES] += token->samples == 0;
        holder->share = round_give(holder->round, token, weight, in, (size_t)order.count);
        order.reduction = REDUCE_MEAN;
    } else if (call == 1) {
        fill_bytes(in, sizeof holder->in[call], below(UINT64_MAX), true);
        order.kind = CALL_BROADCAST;
        order.root = (int)(token->step / 3 % token->world);
    } else {
        fill_bytes(in, sizeof holder->in[call], below(UINT64_MAX), true);
        order = token->step % 2 ? (struct order){.kind = CALL_BARRIER} : order;
    }
    begin_call(holder, order, error);
    holder->doing = holder->begun > token->step % SIM_STEP_CALLS || one_in(3) ? WAITING : CALLING;
    return LW_OK;
}

static void note_outcome(struct holder *holder, uint32_t call, bool void_output)
{
    const float *output = call == 1 ? holder->in[call] : holder->out[call];
    bool barrier = call == 2 && holder->token.step % 2;
    size_t count = void_output || barrier ? 0 : (size_t)count_of(holder, call);
    if (call == 0 && !void_output)
        round_check_mean(holder->round, holder->share, output, count);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = 0;
        memcpy(&bits, &output[i], sizeof bits);
        holder->outcome = holder->outcome * 0x100000001B3 + bits + 1;
    }
}

static int await_calls(struct holder *holder, struct error *error)
{
    struct client *client = holder->loop.client;
    if (holder->awaited < holder->begun) {
        int result = await_call(holder, error);
        if (result != LW_OK && result != LW_ELOST)
            return result;
        require(result == LW_OK || holder->awaited == 2 || client_is_stale(client),
                "%s has lost a sum, but not its step", holder->loop.name);
        note_outcome(holder, holder->awaited - 1, result == LW_ELOST);
    } else if (client_is_stale(client)) {
        holder->doing = STEPPING;
    } else if (holder->begun <= holder->token.step % SIM_STEP_CALLS) {
        holder->doing = CALLING;
    } else {
        holder->state = round_end(holder->round, holder->job, holder->outcome);
        holder->state->position = client->requests.token.end_position;
        holder->updated = true;
        holder->doing = ++holder->steps == holder->loop.habits.quota ? LEAVING : STEPPING;
    }
    return LW_OK;
}

static int store_and_begin(struct holder *holder, struct error *error)
{
    int result = holder->token.store ? store(holder, error) : LW_OK;
    if (result != LW_OK)
        return result;
    holder->doing = holder->done ? LEAVING : CALLING;
    holder->outcome = holder->begun = holder->awaited = 0;
    if (!holder->done)
        holder->round = round_begin(holder->stamp, holder->job, &holder->token, holder->state);
    return LW_OK;
}

/* ---- Going */

static int leave(struct holder *holder, struct error *error)
{
    focus->left_early |= !holder->done;
    holder->updated = false;
    int result = client_leave(holder->loop.client, holder->farewell, error);
    if (result == LW_STORE) {
        trace("%s is to store step %" PRIu64, holder->loop.name, holder->state->step);
        sim_cases[CASE_PARTING]++;
        holder->doing = PARTING;
        return LW_OK;
    }
    if (result != LW_OK)
        return result;
    holder->has_left = holder->farewell != FAREWELL_HURRY;
    require(!holder->final || holder->farewell != FAREWELL_FINISH || !world.checkpoints ||
                !world.named_folder || holder->state->filed || focus->lost_folder || holder->late ||
                holder->state->step == 0,
            "%s finishes well, and its final state is in no checkpoint", holder->loop.name);
    return LW_DONE;
}

static int call(struct loop *loop, struct error *error)
{
    struct holder *holder = CONTAINER_OF(loop, struct holder, loop);
    if (loop->dismissed && !holder->updated && holder->doing < LEAVING) {
        holder->farewell = one_in(4) ? FAREWELL_HURRY : FAREWELL_LEAVE;
        /* Its state then goes with it. */
        focus->harmed |= holder->farewell == FAREWELL_HURRY ||
                         (holder->state->step > 0 && loop->client->member.phase != PHASE_RUNNING);
        focus->left_early = true;
        holder->doing = LEAVING;
    }
    int result = LW_OK;
    switch (holder->doing) {
    case JOINING:
        result = client_join(loop->client, error);
        holder->doing = result == LW_OK ? STEPPING : JOINING;
        return result;
    case STEPPING:
        return next_step(holder, error);
    case RECEIVING:
        return receive_state(holder, error);
    case STORING:
        return store_and_begin(holder, error);
    case CALLING:
        return make_calls(holder, error);
    case WAITING:
        return await_calls(holder, error);
    case PARTING:
        result = store(holder, error);
        holder->doing = result == LW_OK ? LEAVING : PARTING;
        return result;
    default:
        return leave(holder, error);
    }
}

static void end(struct loop *loop)
{
    focus->dropped_state |= !CONTAINER_OF(loop, struct holder, loop)->has_left;
}

struct loop *holder_start(void)
{
    struct holder *holder = sim_alloc(sizeof *holder);
    holder->loop = (struct loop){.call = call, .end = end};
    holder->state = state_create();
    holder->token = (lw_token)LW_TOKEN_INIT;
    return &holder->loop;
}

void holder_check_plan(const struct client *client, uint64_t claimed_us)
{
    const struct plan *plan = &client->joining.plan;
    struct point newest = disk_newest(plan->point.job, claimed_us);
    bool tidying = false;
    for (uint32_t i = 0; i < world.shard_count; i++)
        tidying |= world.servers[i] && tenancy_of(world.servers[i])->first;
    require(plan->point.step >= newest.step || (tidying && focus->restarted) ||
                (plan->restored.job && point_before(newest, plan->restored)),
            "%s passes over the checkpoint of step %" PRIu64, client->config.name, newest.step);
    require(!world.named_folder || client->config.restart || plan->point.generation > 1 ||
                tidying || !disk_newest(0, claimed_us).job,
            "%s starts afresh beside a checkpoint", client->config.name);
    /* A worker asks for its next token before it has ended a step. */
    require(!world.named_folder || focus->dropped_state || plan->point.step + 1 >= focus->owed_step,
            "SIGTERM left no checkpoint of step %" PRIu64 " or later", focus->owed_step);
    sim_cases[CASE_REWIND] += client->holding.rewound_stamp == client->joining.views[0].stamp &&
                              client->holding.rewound_stamp;
    sim_cases[CASE_HELD_REDEAL] += plan->foreign_parts && plan->foreign_parts != world.shard_count;
}
