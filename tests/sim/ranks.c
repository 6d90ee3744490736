/* Fixed ranks. Those of a world follow one script of calls, several at a time, and check each
 * result against the whole arrays combined in one place. In some scripts one rank makes a call
 * differently, which must then fail for all its parties. */
#include "libworker/core/client_state.h"
#include "proto/base/bf16.h"
#include "proto/int8.h"
#include "psd/job/parts.h"
#include "psd/lane/combine.h"
#include "tests/sim/loops.h"

#define MOST_WORLDS 3
#define MOST_CALLS 16
#define COMMS 3
#define MOST_COUNT 150
#define PART_BYTES ((MOST_COUNT + 1) * sizeof(uint64_t))
#define UNTOUCHED 0xA5

/* A world that never came together is killed after this long, so that its waits are explained. */
#define LAUNCHER_PATIENCE_US (12000 * MS)

/* `order.root` receives what `sender` sends. */
struct line {
    struct order order;
    uint32_t sender;
    uint32_t repeats; /* it sums the same buffer as so many lines before it */
};

struct script {
    struct script *older;
    uint64_t id;
    uint32_t size, length;
    struct group {
        int ranks[SIM_RANKS];
        int size;
    } groups[COMMS];
    struct line lines[MOST_CALLS];
    uint32_t wrong_line, culprit; /* the first is past the end if none is */

    struct rank *ranks[SIM_RANKS];
    bool met;          /* all its ranks have been in the job at once */
    bool deserted;     /* one has gone before the script's end */
    uint64_t ended_us; /* when the first did, for any reason */
};

struct rank {
    struct loop loop;
    struct script *script;
    int number, comms[COMMS];
    bool joined, dead;
    uint32_t next, depth, open_count;
    struct open_call {
        int64_t id;
        uint32_t line;
        size_t size;
        uint8_t *out, *expected;
    } open[MOST_CALLS];
    uint8_t *last_in;
};

/* ---- Scripts */

static int place_in(const struct group *group, int rank)
{
    int at = group->size - 1;
    while (at >= 0 && group->ranks[at] != rank)
        at--;
    return at;
}

static struct line choose_line(const struct script *script)
{
    struct order order = {.comm = one_in(2) ? 0 : (int)below(COMMS)};
    uint32_t size = (uint32_t)script->groups[order.comm].size;
    order.kind = (enum call_kind)below(CALL_KINDS);
    if (order.kind == CALL_SEND || order.kind == CALL_RECEIVE)
        order.kind = size > 1 ? CALL_SEND : CALL_ALL_REDUCE;
    if (order.kind != CALL_BARRIER)
        order.type = one_in(3) ? ELEMENT_F32 : (int)below(ELEMENT_TYPES);
    if (order.kind <= CALL_REDUCE_SCATTER)
        order.reduction = (int)below(order.type < ELEMENT_U8 ? REDUCE_AND : REDUCTIONS);
    if (order.kind == CALL_REDUCE || order.kind == CALL_BROADCAST || order.kind == CALL_SEND)
        order.root = (int)below(size);
    if (order.kind != CALL_BARRIER && order.kind != CALL_ALL_TO_ALL)
        order.count = (int64_t)below(one_of(3, 20, MOST_COUNT));
    order.tag = (int)below(2);
    uint32_t other = (uint32_t)order.root + 1 + (uint32_t)below(size - 1);
    return (struct line){order, other < size ? other : other - size, 0};
}

/* As a training loop does with its gradients. */
static void repeat_a_sum(struct script *script)
{
    struct line *first = &script->lines[1];
    first->order.kind = one_of(CALL_ALL_REDUCE, CALL_ALL_REDUCE, CALL_REDUCE);
    first->order.type = ELEMENT_F32;
    first->order.reduction = (int)one_of(REDUCE_SUM, REDUCE_MEAN);
    first->order.count = (int64_t)between(4, MOST_COUNT);
    first->order.root = 0;
    for (uint32_t i = 1; i < 5 && 1 + i < script->length; i++)
        first[i] = (struct line){first->order, .repeats = i};
    script->wrong_line = UINT32_MAX;
}

void ranks_launch(uint64_t delay_us)
{
    if (focus->scripts && focus->scripts->id == MOST_WORLDS)
        return;
    struct script *script = sim_alloc(sizeof *script);
    script->older = focus->scripts;
    script->id = script->older ? script->older->id + 1 : 1;
    script->size = focus->crew;
    script->length = (uint32_t)between(2, MOST_CALLS);
    focus->scripts = script;
    for (struct group *group = script->groups; group < script->groups + COMMS; group++) {
        for (int i = 0; i < (int)script->size; i++) {
            uint64_t at = group == script->groups ? (uint64_t)i : below((uint64_t)i + 1);
            group->ranks[i] = group->ranks[at];
            group->ranks[at] = i;
        }
        group->size = (int)(group == script->groups ? script->size : between(1, script->size));
    }
    for (uint32_t i = 0; i < script->length; i++)
        script->lines[i] = choose_line(script);
    if (!one_in(4))
        script->lines[0] = (struct line){.order.kind = CALL_BARRIER};
    script->wrong_line = (uint32_t)below(4 * (uint64_t)script->length);
    const struct line *wrong =
        &script->lines[script->wrong_line < script->length ? script->wrong_line : 0];
    const struct group *group = &script->groups[wrong->order.comm];
    script->culprit = wrong->order.kind == CALL_SEND ? wrong->sender : (uint32_t)below(group->size);
    script->wrong_line = group->size > 1 ? script->wrong_line : UINT32_MAX;
    if (focus->spec.wire == WIRE_INT8 && one_in(2))
        repeat_a_sum(script);
    for (uint32_t i = 0; i < script->size; i++)
        operator_hire((struct habits){.script = script, .rank = i},
                      delay_us + below(10 * (uint64_t)world.latency_us));
}

static bool has_met(const struct script *script)
{
    for (uint32_t i = 0; i < script->size * world.shard_count; i++) {
        const struct rank *rank = script->ranks[i % script->size];
        const struct job_parts *shard = server_job(world.servers[i / script->size]);
        const struct membership *member = rank && !rank->dead ? &rank->loop.client->member : NULL;
        if (!member || !shard || member->phase != PHASE_RUNNING ||
            shard->generation.stamp != member->stamp ||
            !roster_find(&shard->roster, member->worker))
            return false;
    }
    return true;
}

/* A rank that comes after another has gone cannot tell that from one that has yet to start. */
void ranks_tend(void)
{
    for (const struct script *script = focus->scripts; script; script = script->older) {
        bool hopeless = !script->met && script->ended_us &&
                        world.now_us > script->ended_us + LAUNCHER_PATIENCE_US;
        for (uint32_t i = 0; hopeless && i < focus->trainer_count; i++) {
            if (trainer_client(focus->trainers[i])->config.seat.world == script->id)
                trainer_dismiss(focus->trainers[i]);
        }
    }
}

/* ---- What a call must give. Places are those in the line's group. */

static int64_t pair_count(const struct script *script, uint32_t line, int from, int to)
{
    uint64_t key =
        world.seed + script->id * 1009 + (uint64_t)line * 101 + (uint64_t)(from * 8 + to);
    return (int64_t)(random_next(&key) % (from == to ? 40 : 80)) / 2 * (key % 5 != 0);
}

/* Part `part` of what the rank at place `from` gives. */
static void write_part(const struct script *script, uint32_t line, int from, int part, size_t size,
                       uint8_t *to)
{
    line -= script->lines[line].repeats;
    uint64_t key = world.seed << 24 | script->id << 20 | line << 8 | (uint32_t)(from << 4 | part);
    fill_bytes(to, size, key, script->lines[line].order.type < ELEMENT_U8);
}

/* A buffer's errors are kept from its second sum on, by each rank and for the outcome. */
static void reduce_int8(const struct script *script, uint32_t line, int part, float *to)
{
    const struct order *order = &script->lines[line].order;
    const struct group *group = &script->groups[order->comm];
    size_t count = (size_t)order->count;
    float residuals[SIM_RANKS + 1][MOST_COUNT] = {0}, given[MOST_COUNT];
    uint8_t bytes[PART_BYTES];
    for (uint32_t turn = 0; turn <= script->lines[line].repeats; turn++) {
        memset(to, 0, count * sizeof *to);
        for (int rank = 0; rank < (int)script->size; rank++) {
            if (place_in(group, rank) < 0)
                continue;
            write_part(script, line, place_in(group, rank), part, count * sizeof *given,
                       (uint8_t *)given);
            int8_encode(bytes, given, turn ? residuals[rank] : NULL, count);
            int8_add(to, bytes, order->reduction == REDUCE_MEAN ? 1 / (float)group->size : 1,
                     count);
        }
        int8_encode(bytes, to, turn ? residuals[SIM_RANKS] : NULL, count);
    }
    int8_decode(to, bytes, count);
    sim_cases[CASE_REPEATED] += script->lines[line].repeats > 1;
}

static void reduce(const struct script *script, uint32_t line, int part, uint8_t *to)
{
    const struct order *order = &script->lines[line].order;
    const struct group *group = &script->groups[order->comm];
    _Alignas(8) uint8_t given[SIM_RANKS + 1][PART_BYTES];
    struct operand operands[SIM_RANKS];
    size_t count = (size_t)order->count, size = count * element_bytes(order->type), n = 0;
    bool narrow = order->type == ELEMENT_F32 && order->reduction <= REDUCE_MEAN &&
                  is_narrowed(count) && group->size > 1;
    if (narrow && focus->spec.wire == WIRE_INT8)
        return reduce_int8(script, line, part, (float *)to);
    uint8_t *spare = given[SIM_RANKS];
    for (int rank = 0; rank < (int)script->size; rank++) {
        if (place_in(group, rank) < 0)
            continue;
        write_part(script, line, place_in(group, rank), part, size, narrow ? spare : given[n]);
        if (narrow)
            bf16_narrow((uint16_t *)given[n], (const float *)spare, count);
        operands[n] = (struct operand){given[n], 1};
        n++;
    }
    combine(narrow ? ELEMENT_BF16 : order->type, order->reduction, operands, n,
            (void *[]){narrow ? spare : to}, 1, narrow ? size / 2 : size);
    if (narrow)
        bf16_widen((float *)to, (const uint16_t *)spare, count);
}

static void expect(const struct script *script, uint32_t line, int place, uint8_t *to)
{
    const struct order *order = &script->lines[line].order;
    size_t width = element_bytes(order->type), size = (size_t)order->count * width;
    if (order->kind == CALL_ALL_REDUCE || (order->kind == CALL_REDUCE && place == order->root))
        reduce(script, line, 0, to);
    else if (order->kind == CALL_REDUCE_SCATTER)
        reduce(script, line, place, to);
    else if (order->kind == CALL_BROADCAST)
        write_part(script, line, order->root, 0, size, to);
    else if (order->kind == CALL_SEND && place == order->root)
        write_part(script, line, (int)script->lines[line].sender, 0, size, to);
    bool pairs = order->kind == CALL_ALL_TO_ALL;
    for (int from = 0;
         (pairs || order->kind == CALL_ALL_GATHER) && from < script->groups[order->comm].size;
         from++, to += size) {
        size = pairs ? (size_t)pair_count(script, line, from, place) * width : size;
        write_part(script, line, from, pairs ? place : 0, size, to);
    }
}

/* ---- A rank's program */

/* A send and a receive with different tags never meet. */
static void spoil(struct order *order, bool culprit)
{
    bool pairwise = order->kind == CALL_SEND || order->kind == CALL_RECEIVE;
    if (pairwise && world.seed % 2)
        order->tag = 100 + culprit;
    else if (!culprit)
        return;
    else if (order->kind == CALL_ALL_TO_ALL || (order->kind == CALL_ALL_GATHER && one_in(2)))
        order->type = order->type == ELEMENT_U8 ? ELEMENT_I8 : ELEMENT_U8;
    else if (order->kind <= CALL_REDUCE_SCATTER && one_in(3))
        order->reduction = order->reduction == REDUCE_SUM ? REDUCE_MAX : REDUCE_SUM;
    else if (order->kind == CALL_BARRIER || (!pairwise && one_in(3)))
        order->kind = order->kind == CALL_ALL_REDUCE ? CALL_REDUCE : CALL_ALL_REDUCE;
    else if ((order->kind == CALL_BROADCAST || order->kind == CALL_REDUCE) && one_in(2))
        order->root = !order->root;
    else
        order->count = order->count > 1 && one_in(2) ? order->count / 2 : order->count + 1;
}

static int begin_line(struct rank *rank, uint32_t line, int place, struct error *error)
{
    const struct script *script = rank->script;
    struct order order = script->lines[line].order;
    int size = script->groups[order.comm].size;
    size_t width = element_bytes(order.type), room = (size_t)size * PART_BYTES, at = 0, own = 0;
    uint8_t *in = sim_alloc(room), *out = memset(sim_alloc(room), UNTOUCHED, room);
    uint8_t *expected = memset(sim_alloc(room), UNTOUCHED, room), *own_out = out;
    int64_t in_counts[SIM_RANKS], out_counts[SIM_RANKS];
    bool pairs = order.kind == CALL_ALL_TO_ALL;
    for (int i = 0; i < size; i++) {
        in_counts[i] = pairs ? pair_count(script, line, place, i) : order.count;
        out_counts[i] = pair_count(script, line, i, place);
        write_part(script, line, place, i, (size_t)in_counts[i] * width, in + at);
        own = i == place ? at : own;
        own_out += i < place ? (size_t)out_counts[i] * width : 0;
        at += (size_t)in_counts[i] * width;
    }
    expect(script, line, place, expected);
    /* lw_ functions copy what a rank gives to itself, which the core leaves to them. */
    if (pairs || size == 1)
        memcpy(own_out, in + own, (size_t)in_counts[place] * width);
    bool repeated = line + 1 < script->length && script->lines[line + 1].repeats;
    if (order.kind == CALL_BROADCAST ? place == order.root
                                     : order.kind == CALL_ALL_REDUCE && one_in(2) && !repeated &&
                                           !script->lines[line].repeats)
        in = memcpy(out, in, (size_t)order.count * width);
    in = rank->last_in = script->lines[line].repeats ? rank->last_in : in;
    if (order.kind == CALL_SEND && place == order.root) {
        order.kind = CALL_RECEIVE;
        order.root = (int)script->lines[line].sender;
    }
    order.in = order.kind == CALL_RECEIVE ? NULL : in;
    order.out = order.kind == CALL_SEND ? NULL : out;
    order.in_counts = in_counts;
    order.out_counts = out_counts;
    order.comm = rank->comms[order.comm];
    if (line == script->wrong_line)
        spoil(&order, place == (int)script->culprit);
    int64_t id = client_begin_call(rank->loop.client, &order, &(struct seat){0}, error);
    trace("%s (rank %d of world %" PRIu64 ") begins line %u%s: %s", rank->loop.name, rank->number,
          script->id, line, line == script->wrong_line ? ", which is wrong" : "",
          id > 0 ? call_describe(&rank->loop.client->calls.last).text : error->text);
    if (id > 0)
        rank->open[rank->open_count++] = (struct open_call){id, line, room, out, expected};
    sim_cases[CASE_SUBGROUP] += order.comm != 0;
    return id > 0 ? LW_OK : (int)id;
}

static int await_line(struct rank *rank, struct error *error)
{
    const struct open_call *call = &rank->open[rank->open_count - 1];
    int result = client_await_call(rank->loop.client, call->id, true, error);
    if (result != LW_OK)
        return result;
    require(call->line != rank->script->wrong_line,
            "a call of %s ends well, though its parties disagree", rank->loop.name);
    require(memcmp(call->out, call->expected, call->size) == 0, "%s gets a wrong result in line %u",
            rank->loop.name, call->line);
    sim_cases[CASE_CALL]++;
    struct open_call *chosen = &rank->open[below(--rank->open_count)], last = *chosen;
    if (rank->open_count > 0) { /* to be waited for next */
        *chosen = rank->open[rank->open_count - 1];
        rank->open[rank->open_count - 1] = last;
    }
    return LW_OK;
}

static int join(struct rank *rank, struct error *error)
{
    struct script *script = rank->script;
    int result = client_join(rank->loop.client, error);
    rank->joined = result == LW_OK;
    script->met |= rank->joined && has_met(script);
    for (int i = 1; rank->joined && result >= 0 && i < COMMS; i++) {
        const struct group *group = &script->groups[i];
        if (place_in(group, rank->number) >= 0)
            result = rank->comms[i] =
                client_add_comm(rank->loop.client, group->ranks, group->size, i, error);
    }
    return rank->joined && result >= 0 ? LW_OK : result;
}

static int follow_script(struct rank *rank, struct error *error)
{
    struct script *script = rank->script;
    if (!rank->joined && !rank->loop.dismissed)
        return join(rank, error);
    if (rank->loop.dismissed || (rank->next == script->length && rank->open_count == 0)) {
        script->deserted |= rank->loop.dismissed;
        focus->left_early |= rank->loop.dismissed;
        int result = client_leave(rank->loop.client,
                                  rank->loop.dismissed ? FAREWELL_HURRY : FAREWELL_FINISH, error);
        return result == LW_OK ? LW_DONE : result;
    }
    if (rank->next == script->length || rank->open_count == rank->depth)
        return await_line(rank, error);
    const struct line *line = &script->lines[rank->next++];
    int place = place_in(&script->groups[line->order.comm], rank->number);
    bool bystander =
        line->order.kind == CALL_SEND && place != line->order.root && place != (int)line->sender;
    return place < 0 || bystander ? LW_OK : begin_line(rank, rank->next - 1, place, error);
}

static int call(struct loop *loop, struct error *error)
{
    struct rank *rank = CONTAINER_OF(loop, struct rank, loop);
    const struct script *script = rank->script;
    int result = follow_script(rank, error);
    if (result != LW_ECALL)
        return result;
    trace("%s fails: %s", loop->name, error->text);
    bool wrong = script->wrong_line < script->length, stuck = strstr(error->text, "for each other");
    bool discord = strstr(error->text, ", but rank");
    require(wrong || (!stuck && !discord && (focus->harmed || script->deserted)),
            "%s fails without cause: %s", loop->name, error->text);
    sim_cases[stuck ? CASE_DEADLOCK : discord ? CASE_DISCORD : CASE_RANK_LOST]++;
    focus->left_early = true;
    return LW_DONE;
}

static void end(struct loop *loop)
{
    struct rank *rank = CONTAINER_OF(loop, struct rank, loop);
    rank->dead = true;
    if (!rank->script->ended_us)
        rank->script->ended_us = world.now_us;
}

struct loop *rank_start(struct habits habits, struct seat *seat)
{
    struct rank *rank = habits.script->ranks[habits.rank] = sim_alloc(sizeof *rank);
    *rank = (struct rank){{.call = call, .end = end},
                          habits.script,
                          (int)habits.rank,
                          .depth = one_of(1, 1, 2, 4, MOST_CALLS)};
    *seat = (struct seat){habits.script->id, habits.rank, habits.script->size};
    return &rank->loop;
}
