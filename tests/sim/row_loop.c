/* A training loop's calls for tables, in any order. Time passes wherever libworker/tables.c lets go
 * of the lock. */
#include "libworker/core/client_state.h"
#include "tests/sim/sets/sets.h"

#define MOST_KEYS 10  /* of a call */
#define MOST_CALLS 6  /* of a turn */
#define PEEKED_KEYS 2 /* the last of a table, which are only ever peeked at */

struct batch {
    uint32_t table, count;
    uint8_t picks[MOST_KEYS];
    int64_t keys[MOST_KEYS];
    uint64_t floor; /* as in a lookup */
    bool ahead;
};

struct row_loop {
    struct client *client;
    struct turn *turn, *last_turn;
    uint32_t calls_left;
    struct batch fetched[2 * MOST_CALLS], ahead[MOST_CALLS]; /* for this turn, and for the next */
    uint32_t fetched_count, ahead_count;

    /* The call under way, or the last. */
    enum stage {
        IDLE,
        ASKING,
        MAKING,
        FILLING,
        AWAITING,
        SPREADING,
    } stage;
    enum errand_kind kind;
    bool prefetches;
    struct batch batch;
    struct row_set *set;
    struct errand *errand;
    struct lookup lookup;
    lw_bags bags;
    int64_t offsets[MOST_KEYS];
    float weights[MOST_KEYS], vectors[MOST_KEYS * SIM_WIDTH];
};

struct row_loop *row_loop_create(struct client *client)
{
    struct row_loop *loop = sim_alloc(sizeof *loop);
    loop->client = client;
    return loop;
}

void row_loop_turn(struct row_loop *loop, struct turn *turn)
{
    loop->last_turn = loop->turn;
    loop->turn = turn;
    loop->calls_left = one_in(world.abstain_odds) ? 0 : (uint32_t)between(1, MOST_CALLS);
    memcpy(loop->fetched, loop->ahead, sizeof loop->ahead);
    loop->fetched_count = loop->ahead_count;
    loop->ahead_count = 0;
}

bool row_loop_is_due(const struct row_loop *loop)
{
    return loop && (loop->calls_left > 0 || loop->stage != IDLE);
}

bool row_loop_is_busy(const struct row_loop *loop)
{
    return loop && loop->stage != IDLE;
}

static void let_go(struct row_loop *loop, bool spent)
{
    if (loop->errand)
        errand_release(loop->errand, spent);
    row_set_release(loop->set);
    loop->errand = NULL;
    loop->set = NULL;
}

void row_loop_end(struct row_loop *loop)
{
    let_go(loop, true);
    loop->stage = IDLE;
}

/* ---- Choosing a call */

static bool is_in_step(const struct row_loop *loop)
{
    return !loop->client->config.observer && !loop->client->steps.done;
}

static void choose_batch(struct batch *batch, bool peeks)
{
    *batch = (struct batch){.table = (uint32_t)below(focus->spec.n_tables),
                            .count = one_in(16) ? 0 : (uint32_t)between(1, MOST_KEYS)};
    uint32_t choices = peeks ? SIM_KEYS : one_of(4, SIM_KEYS - PEEKED_KEYS, SIM_KEYS - PEEKED_KEYS);
    for (uint32_t i = 0; i < batch->count; i++) {
        batch->picks[i] = (uint8_t)below(choices);
        batch->keys[i] = focus->tables[batch->table].keys[batch->picks[i]];
    }
}

/* Some may be empty. The weights are such that no product is rounded. */
static void choose_bags(struct row_loop *loop)
{
    const struct batch *batch = &loop->batch;
    loop->bags = (lw_bags){batch->count, batch->keys, batch->count, NULL, NULL};
    if (loop->kind == ERRAND_SET || !one_in(3))
        return;
    loop->bags.bag_count = (int64_t)between(1, 4);
    loop->bags.offsets = loop->offsets;
    for (int64_t i = 1; i < loop->bags.bag_count; i++)
        loop->offsets[i] = (int64_t)between((uint64_t)loop->offsets[i - 1], batch->count);
    loop->bags.weights = one_in(2) ? loop->weights : NULL;
    for (uint32_t i = 0; i < batch->count; i++)
        loop->weights[i] = (float)below(4) - 1;
}

static void choose_call(struct row_loop *loop)
{
    const struct client *client = loop->client;
    bool opens = (uint64_t)loop->turn->token.step < steps_opening(&client->steps) &&
                 !(world.sets && (focus->spec.async || focus->spec.aggregate));
    loop->kind = !is_in_step(loop) ? one_of(ERRAND_PULL, ERRAND_PEEK, ERRAND_PEEK, ERRAND_AHEAD)
                 : opens && one_in(world.chore_odds)
                     ? ERRAND_SET
                     : one_of(ERRAND_PULL, ERRAND_PULL, ERRAND_PULL, ERRAND_PEEK, ERRAND_AHEAD,
                              ERRAND_AHEAD, ERRAND_PUSH, ERRAND_PUSH, ERRAND_PUSH);
    bool pulls = loop->kind == ERRAND_PULL && is_in_step(loop);
    bool takes = loop->kind <= ERRAND_PEEK && loop->fetched_count > 0 && !one_in(4);
    loop->prefetches = loop->kind == ERRAND_AHEAD || (loop->kind == ERRAND_PULL && one_in(4));
    if (takes)
        loop->batch = loop->fetched[below(loop->fetched_count)];
    else
        choose_batch(&loop->batch, loop->kind <= ERRAND_PEEK && !pulls);
    choose_bags(loop);
    loop->batch.floor = UINT64_MAX;
    loop->batch.ahead = loop->kind == ERRAND_AHEAD;
    loop->calls_left--;
    loop->stage = ASKING;
}

/* ---- Lookups */

static uint32_t width_of(const struct row_loop *loop)
{
    return focus->spec.tables[loop->batch.table]->width;
}

static uint32_t keys_of(const struct batch *batch)
{
    uint32_t keys = 0;
    for (uint32_t i = 0; i < batch->count; i++)
        keys |= 1U << batch->picks[i];
    return keys;
}

/* Its rows may be as old as any prefetch of these keys, but in sync mode not as a step before. */
static void note_lookup(struct row_loop *loop)
{
    struct batch *batch = &loop->batch;
    batch->floor = min_u64(batch->floor, sheet_serial);
    if (loop->kind != ERRAND_PEEK)
        focus->tables[batch->table].pulled |= keys_of(batch);
    for (uint32_t i = 0; i < loop->fetched_count && !loop->prefetches; i++) {
        const struct batch *earlier = &loop->fetched[i];
        if (earlier->table == batch->table && earlier->count == batch->count &&
            memcmp(earlier->picks, batch->picks, batch->count) == 0 &&
            (focus->spec.async || !earlier->ahead))
            batch->floor = min_u64(batch->floor, earlier->floor);
    }
}

/* In async mode, a lookup does not overtake its worker's last step. */
static void check_own_update(const struct row_loop *loop)
{
    const struct turn *last = loop->last_turn;
    require(!last || last->epoch != loop->turn->epoch || last->worker != loop->turn->worker ||
                last->anchors_counted == last->anchors_pushed,
            "%s looks rows up without its own last gradients", loop->client->config.name);
}

static void note_prefetch(struct row_loop *loop)
{
    if (loop->batch.ahead)
        loop->ahead[loop->ahead_count++] = loop->batch;
    else
        loop->fetched[loop->fetched_count++] = loop->batch;
}

/* A shard that has given this worker up may go on without it, before the worker hears so. */
static void describe_lookup(struct row_loop *loop)
{
    struct client *client = loop->client;
    bool current =
        focus->spec.async || client->config.observer || (client->steps.done && focus->harmed);
    bool late = client_is_stale(client) ||
                (loop->kind == ERRAND_PEEK && is_in_step(loop) && focus->spec.aggregate);
    loop->lookup = (struct lookup){
        .epoch = model_epoch(client->member.stamp),
        .table = loop->batch.table,
        .floor = loop->batch.floor,
        .when = current ? ANY_STEP
                : late  ? FROM_STEP
                        : AT_STEP,
        .step = (uint64_t)loop->turn->token.step,
        .narrow = focus->spec.wire && is_in_step(loop),
        .reader = client->config.name,
    };
    sim_cases[CASE_ROW_OBSERVED] += client->config.observer;
    sim_cases[CASE_ROW_FINAL] += client->steps.done;
    sim_cases[CASE_ROW_PREFETCHED] += loop->errand->kind == ERRAND_AHEAD;
    sim_cases[CASE_ROW_MAPPED] += loop->errand->in.at && client->links.all->transport->shares;
}

static int64_t bag_of(const lw_bags *bags, int64_t at)
{
    int64_t bag = bags->offsets ? bags->bag_count - 1 : at;
    while (bags->offsets && bags->offsets[bag] > at)
        bag--;
    return bag;
}

static float weight_of(const lw_bags *bags, uint32_t at)
{
    return bags->weights ? bags->weights[at] : 1;
}

static void check_rows(struct row_loop *loop)
{
    const struct batch *batch = &loop->batch;
    const struct errand *errand = loop->errand;
    size_t width = width_of(loop);
    float rows[MOST_KEYS * SIM_WIDTH], sums[MOST_KEYS * SIM_WIDTH] = {0};
    row_set_spread(errand->set, &(lw_bags){batch->count, batch->keys, batch->count, NULL, NULL},
                   errand->rows, rows);
    row_set_spread(errand->set, &loop->bags, errand->rows, loop->vectors);
    for (uint32_t at = 0; at < batch->count && !world.unchecked; at++) {
        (world.sets ? guesses_check : lookup_check)(&loop->lookup, batch->picks[at],
                                                    rows + at * width);
        for (size_t i = 0; i < width; i++)
            sums[(size_t)bag_of(&loop->bags, at) * width + i] +=
                weight_of(&loop->bags, at) * rows[at * width + i];
    }
    for (size_t i = 0; i < (size_t)loop->bags.bag_count * width; i++)
        require(loop->vectors[i] == sums[i], "%s gets a wrong sum for a bag", loop->lookup.reader);
    sim_cases[CASE_ROW_BAGS] += loop->bags.offsets != NULL;
}

/* ---- Pushes and imports */

/* Small whole numbers, whose sums neither bf16 nor any order rounds. */
static void fill_gradients(struct row_loop *loop)
{
    for (int64_t i = 0; i < loop->bags.bag_count * width_of(loop); i++)
        loop->vectors[i] = (float)below(15) - 7;
    row_set_collect(loop->errand->set, &loop->bags, loop->vectors, loop->errand->rows);
}

static void note_push(struct row_loop *loop)
{
    const struct batch *batch = &loop->batch;
    size_t width = width_of(loop);
    if (!loop->turn->rows)
        loop->turn->rows = sim_alloc(sizeof *loop->turn->rows);
    struct row_gradients *rows = loop->turn->rows;
    rows->pushed[batch->table] = true;
    rows->keys[batch->table] |= keys_of(batch);
    for (uint32_t at = 0; at < batch->count; at++) {
        const float *gradient = loop->vectors + (size_t)bag_of(&loop->bags, at) * width;
        for (size_t i = 0; i < width; i++)
            rows->sums[batch->table][batch->picks[at]][i] +=
                weight_of(&loop->bags, at) * gradient[i];
    }
}

/* Only the last of a key that repeats is right. */
static void fill_values(struct row_loop *loop)
{
    const struct batch *batch = &loop->batch;
    uint32_t width = width_of(loop);
    for (uint32_t at = 0; at < batch->count; at++) {
        bool repeats = memchr(batch->picks + at + 1, batch->picks[at], batch->count - at - 1);
        for (uint32_t i = 0; i < width; i++)
            loop->vectors[at * width + i] = repeats ? -1 : imported_value(batch->picks[at], i);
    }
    row_set_assign(loop->errand->set, loop->vectors, loop->errand->rows);
}

static void check_imported(const struct row_loop *loop)
{
    const struct epoch *epoch = model_epoch(loop->client->member.stamp);
    if (world.sets)
        guesses_note_import(epoch, loop->batch.table, keys_of(&loop->batch), true);
    require(world.sets || !(keys_of(&loop->batch) & ~epoch->imported[loop->batch.table]),
            "%s is told that the shards have rows that they lack", loop->client->config.name);
}

/* ---- The stages of a call. Each sets the next, or IDLE. */

static int ask(struct row_loop *loop, struct error *error)
{
    const struct batch *batch = &loop->batch;
    int result = client_allow_rows(loop->client, &loop->kind, error);
    if (result != LW_OK)
        return result;
    if (loop->kind <= ERRAND_AHEAD)
        note_lookup(loop);
    if (loop->kind <= ERRAND_PEEK && focus->spec.async)
        check_own_update(loop);
    if (loop->kind != ERRAND_AHEAD && loop->kind != ERRAND_PUSH)
        loop->errand = client_find_errand(loop->client, batch->table, batch->keys, batch->count,
                                          loop->kind == ERRAND_SET);
    if (!loop->errand)
        loop->set = row_set_create(&focus->spec, batch->table, client_routes(loop->client),
                                   batch->keys, batch->count);
    loop->stage = !loop->errand ? MAKING : loop->prefetches ? IDLE : AWAITING;
    return LW_OK;
}

static int begin(struct row_loop *loop, struct error *error)
{
    bool pushes = loop->kind == ERRAND_PUSH, finite = !pushes || !one_in(4 * world.infinite_odds);
    int result = client_begin_errand(loop->client, loop->errand, finite, error);
    loop->turn->broken |= !finite;
    if (result == LW_OK && world.sets && loop->kind == ERRAND_SET)
        guesses_note_import(loop->turn->epoch, loop->batch.table, keys_of(&loop->batch), false);
    if (result == LW_OK && pushes)
        note_push(loop);
    if (result == LW_OK && loop->prefetches)
        note_prefetch(loop);
    loop->stage = pushes || loop->prefetches ? IDLE : AWAITING;
    return result;
}

static int make(struct row_loop *loop, struct error *error)
{
    int result = client_make_errand(loop->client, loop->kind, loop->set, &loop->errand, error);
    loop->stage = FILLING;
    return result == LW_OK && loop->kind < ERRAND_PUSH ? begin(loop, error) : result;
}

static int await(struct row_loop *loop, struct error *error)
{
    int result = client_await_errand(loop->client, loop->errand, loop->kind, error);
    if (result == CLIENT_WAIT && one_in(16)) { /* LW_EAGAIN, and the same call again */
        let_go(loop, false);
        loop->stage = ASKING;
        return LW_OK;
    }
    if (result != LW_OK && result != LW_EFULL)
        return result;
    require(result == LW_OK || shards_may_fill(), "%s is told of a full shard",
            loop->client->config.name);
    sim_cases[CASE_ROW_FULL] += result == LW_EFULL;
    if (loop->kind == ERRAND_SET)
        check_imported(loop);
    else
        describe_lookup(loop);
    loop->stage = loop->kind == ERRAND_SET ? IDLE : SPREADING;
    return LW_OK;
}

static int run_stage(struct row_loop *loop, struct error *error)
{
    switch (loop->stage) {
    case ASKING:
        return ask(loop, error);
    case MAKING:
        return make(loop, error);
    case FILLING:
        (loop->kind == ERRAND_SET ? fill_values : fill_gradients)(loop);
        return begin(loop, error);
    case AWAITING:
        return await(loop, error);
    default:
        check_rows(loop);
        loop->stage = IDLE;
        return LW_OK;
    }
}

/* A call may come to nothing only for a reason that the loop can see. */
static void check_vain(const struct row_loop *loop, int result)
{
    bool stale = client_is_stale(loop->client);
    if (result == LW_ELOST)
        require(focus->harmed || (loop->kind == ERRAND_SET && focus->spec.aggregate) ||
                    (world.sets && (loop->client->config.observer || focus->spec.aggregate ||
                                    loop->client->requests.token.world == 0)),
                "%s loses rows without a fault", loop->client->config.name);
    else
        require(stale || (loop->kind == ERRAND_PUSH && loop->turn->broken) ||
                    (loop->kind == ERRAND_AHEAD && !is_in_step(loop)),
                "a call of %s comes to nothing in a step that counts", loop->client->config.name);
    sim_cases[CASE_ROW_VAIN] += stale && loop->kind == ERRAND_PULL;
}

int row_loop_call(struct row_loop *loop, struct error *error)
{
    if (loop->stage == IDLE)
        choose_call(loop);
    int result = run_stage(loop, error);
    if (result == ROWS_VOID || result == LW_ELOST) {
        check_vain(loop, result);
        row_loop_end(loop);
        return LW_OK;
    }
    if (loop->stage == IDLE)
        let_go(loop, !loop->prefetches || result != LW_OK);
    return result;
}
