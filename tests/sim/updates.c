/* Gradients that name themselves, and the kernels that check each update against the model. */
#include <math.h>

#include "proto/base/bf16.h"
#include "psd/job/parts.h"
#include "psd/optimizer/optimizer.h"
#include "tests/sim/sets/sets.h"

#define BASE 253           /* of a serial's digits */
#define UNFOLLOWED (-1.0F) /* the gradient of an anchor that the model does not follow */

/* The linker sends the lanes' calls of kernels_best() to the second. */
const struct kernels *__real_kernels_best(void); // NOLINT(bugprone-reserved-identifier)
const struct kernels *__wrap_kernels_best(void); // NOLINT(bugprone-reserved-identifier)

static const uint32_t places[SERIAL_DIGITS] = {1, BASE, BASE *BASE};
static const struct kernels *real;
static struct gradient **gradients;
static uint32_t gradient_count, gradient_room;

/* Whole numbers that bf16 holds, and whose weighted sums float holds, so no barrier rounds them.
 * The one after the digits gives int8 a scale of 1. */
static float element(uint32_t serial, uint32_t i, size_t count)
{
    if (count == 1) /* an anchor, which is never narrowed */
        return (float)serial + 1;
    uint32_t digit = i < SERIAL_DIGITS ? serial / places[i] : (serial + i) * 0x9E3779B1 >> 24;
    return i == SERIAL_DIGITS ? 127 : (float)(digit % BASE) - 126;
}

void updates_start(void)
{
    real = __real_kernels_best();
    gradient_count = 0;
}

void updates_stop(void)
{
    for (uint32_t i = 0; i < gradient_count; i++) {
        struct turn *turn = gradients[i]->turn;
        sim_cases[CASE_HALF_PUSH] +=
            !turn->epoch->job->spec.aggregate && turn->counted > 0 && turn->counted < turn->pushed;
        if (turn->rows && turn->anchors_counted > 0 && turn->anchors_counted < turn->anchors_pushed)
            sim_cases[CASE_ROW_HALF_PUSH]++;
        turn->counted = turn->anchors_counted = 0;
    }
}

static bool carries_rows(const struct epoch *epoch, uint32_t chunk)
{
    return chunk_is_anchor(chunk) && epoch->sheets[chunk - focus->layout->first_anchor];
}

struct gradient *model_push(struct turn *turn, uint32_t chunk, const struct version *basis,
                            float *to)
{
    if (world.sets)
        return tree_push(turn, chunk, basis, to);
    if (!model_follows(chunk)) {
        *to = UNFOLLOWED;
        return NULL;
    }
    if (gradient_count == gradient_room) {
        gradient_room = 2 * gradient_room + 1024;
        gradients = sim_resize(gradients, gradient_room * sizeof *gradients);
    }
    struct gradient *gradient = sim_alloc(sizeof *gradient);
    *gradient = (struct gradient){.turn = turn,
                                  .basis = basis,
                                  .serial = gradient_count,
                                  .chunk = chunk,
                                  .finite = !turn->broken};
    gradients[gradient_count++] = gradient;
    uint32_t count = focus->layout->chunks[chunk].count;
    for (uint32_t i = 0; i < count; i++)
        to[i] = element(gradient->serial, i, count);
    turn->pushed += gradient->finite;
    turn->anchors_pushed += gradient->finite && carries_rows(turn->epoch, chunk);
    return gradient;
}

void model_check_counted(const struct gradient *gradient, const struct version *seen)
{
    const struct turn *turn = gradient->turn;
    if (world.sets)
        tree_check_counted(gradient, seen);
    if (world.unchecked || world.sets || !gradient->finite)
        return;
    if (gradient->result) {
        require(!seen || seen->updates >= gradient->result->updates,
                "worker %u sees chunk %u without its own gradient", turn->worker, gradient->chunk);
        return;
    }
    const struct version *version = turn->epoch->chunks[gradient->chunk].newest;
    while (version && version->number > (uint64_t)turn->token.step + 1)
        version = version->parent;
    require(focus->spec.aggregate && version && version->number == (uint64_t)turn->token.step + 1 &&
                version->gradient_count == focus->spec.aggregate,
            "worker %u's gradient of chunk %u in step %" PRId64 " does not count", turn->worker,
            gradient->chunk, turn->token.step);
    sim_cases[CASE_LATE]++;
    sim_cases[CASE_ROW_LATE] += turn->rows && carries_rows(turn->epoch, gradient->chunk);
}

/* ---- Reading a sum */

static float term_at(struct term term, uint32_t i)
{
    return term.bf16 ? bf16_to_float(((const uint16_t *)term.data)[i])
                     : ((const float *)term.data)[i];
}

static bool is_checked(struct term term, size_t count)
{
    return !world.unchecked && !world.sets && (count > 1 || term_at(term, 0) >= 0);
}

static struct gradient *decode(struct term term, size_t count)
{
    uint32_t serial = count == 1 ? (uint32_t)term_at(term, 0) - 1 : 0;
    for (uint32_t i = 0; count > 1 && i < SERIAL_DIGITS; i++)
        serial +=
            (fabsf(term_at(term, i)) <= 126 ? (uint32_t)(term_at(term, i) + 126) : 0) * places[i];
    bool whole =
        serial < gradient_count && gradients[serial]->finite &&
        gradients[serial]->turn->epoch->job->layout->chunks[gradients[serial]->chunk].count ==
            count;
    for (uint32_t i = 0; whole && i < count; i++)
        whole = term_at(term, i) == element(serial, i, count);
    if (!whole)
        sim_fail("a shard adds something that is no whole gradient of a sound step");
    return gradients[serial];
}

static struct gradient *join(struct gradient *sum, struct gradient *gradient)
{
    for (const struct gradient *part = sum; part; part = part->next)
        require(part->turn != gradient->turn, "worker %u counts twice in step %" PRId64,
                part->turn->worker, part->turn->token.step);
    require(!gradient->result, "a gradient of worker %u in step %" PRId64 " counts twice",
            gradient->turn->worker, gradient->turn->token.step);
    gradient->next = sum;
    return gradient;
}

static struct gradient *read_term(const struct history *history, struct term term, size_t count)
{
    if (!term.data)
        return NULL;
    return term.data == history->sum_at ? history->sum : join(NULL, decode(term, count));
}

static void spy_add(float *sum, struct term earlier, struct term last, size_t count)
{
    if (is_checked(last, count)) {
        struct gradient *gradient = decode(last, count);
        focus = gradient->turn->epoch->job;
        struct history *history = &gradient->turn->epoch->chunks[gradient->chunk];
        require(earlier.data || !history->sum, "a sum of chunk %u is lost", gradient->chunk);
        history->sum = join(read_term(history, earlier, count), gradient);
        history->sum_at = sum;
    }
    real->add(sum, earlier, last, count);
}

/* ---- Updating */

static void check_gradient(const struct gradient *gradient, const struct epoch *epoch,
                           uint32_t chunk, uint64_t step)
{
    const struct turn *turn = gradient->turn;
    const struct history *history = &epoch->chunks[chunk];
    require(turn->epoch == epoch && gradient->chunk == chunk && (uint64_t)turn->token.step == step,
            "step %" PRIu64 " of chunk %u has a gradient of another step, chunk or generation",
            step, chunk);
    require(focus->spec.async || gradient->basis == history->newest,
            "worker %u's gradient of chunk %u in step %" PRIu64 " is of another version",
            turn->worker, chunk, step);
    require(samples_add(history->counted, &turn->token),
            "samples from %" PRId64 " count twice in chunk %u", turn->token.first_sample, chunk);
    /* The first two terms commute. */
    const struct gradient *before = gradient->next;
    require(!focus->spec.deterministic || focus->harmed || !before || !before->next ||
                (before->turn->token.rank < turn->token.rank &&
                 before->next->turn->token.rank < turn->token.rank),
            "step %" PRIu64 " of chunk %u is not added in the order of ranks", step, chunk);
}

union tuning model_tuning(uint32_t group, unsigned phase)
{
    union tuning tuning = spec_optimizer(&focus->spec, group).tuning;
    tuning.rate = 1.0 / 64;
    for (int i = 0; i < TUNING_NUMBERS; i++)
        tuning.numbers[i] /= 1 << phase;
    tuning.momentum *= phase != 2;
    tuning.nesterov = phase == 1;
    return tuning;
}

/* The mean by samples, with the tuning of the longest-serving contributor. */
static void compute(struct version *version, const struct chunk *chunk)
{
    uint32_t group = focus->spec.variables[chunk->variable]->group;
    float sum[SIM_CHUNK_ELEMENTS] = {0}, total_weight = 0;
    const struct turn *oldest = version->gradients->turn;
    for (const struct gradient *part = version->gradients; part; part = part->next) {
        float weight = version->gradient_count > 1 ? (float)part->turn->weight : 1;
        for (uint32_t i = 0; i < chunk->count; i++)
            sum[i] += weight * element(part->serial, i, chunk->count);
        total_weight += weight;
        oldest = part->turn->worker < oldest->worker ? part->turn : oldest;
    }
    real->apply(&(struct update){
        .kind = chunk->kind == VARIABLE_TRAINED ? spec_optimizer(&focus->spec, group).kind
                                                : OPTIMIZER_ASSIGN,
        .tuning = &oldest->tunings[group],
        .number = ++version->updates,
        .last = {sum, 1, false},
        .total_weight = total_weight,
        .value = version->arrays[0],
        .state = {version->arrays[1], version->arrays[2]},
        .count = chunk->count,
    });
}

static const struct version *advance(struct epoch *epoch, uint32_t chunk, struct gradient *sum)
{
    const struct version *old = epoch->chunks[chunk].newest;
    uint64_t step = (uint64_t)sum->turn->token.step;
    require(focus->spec.async ? old->seen_until != UINT64_MAX : step >= old->seen_until,
            "step %" PRIu64 " changes chunk %u, which is past it", step, chunk);
    uint32_t count = 0;
    for (const struct gradient *part = sum; part; part = part->next, count++)
        check_gradient(part, epoch, chunk, step);
    uint32_t most = focus->spec.async ? 1 : focus->spec.aggregate;
    require(!most || count <= most, "an update of chunk %u has %u gradients", chunk, count);
    struct version *version = version_add(epoch, chunk, old);
    version->number = version->seen_until = focus->spec.async ? old->number : step + 1;
    version->gradients = sum;
    version->gradient_count = count;
    for (struct gradient *part = sum; part; part = part->next) {
        part->result = version;
        part->turn->counted++;
        part->turn->anchors_counted += carries_rows(epoch, chunk);
    }
    compute(version, &focus->layout->chunks[chunk]);
    rounding_show(version, old, chunk);
    if (sim_verbosity > 1)
        trace("chunk %u gets %u gradients of step %" PRIu64, chunk, count, step);
    sim_cases[CASE_UPDATE]++;
    return version;
}

/* Gives its job the focus. */
static const struct server *find_owner(const float *value, uint32_t *index)
{
    for (uint32_t i = 0; i < world.shard_count * world.job_count; i++) {
        const struct server *server = world.servers[i / world.job_count];
        focus = &world.jobs[i % world.job_count];
        const struct tensors *live = server ? server_job(server)->generation.live : NULL;
        for (*index = 0; live && *index < live->chunk_count; ++*index) {
            if (live->arrays[0] + live->layout.chunks[live->numbers[*index]].shard_offset == value)
                return server;
        }
    }
    sim_fail("a shard updates something that is no chunk");
}

static bool spy_apply(const struct update *update)
{
    if (world.sets)
        return tree_apply(real, update);
    if (!is_checked(update->last, update->count))
        return real->apply(update);
    uint32_t index = 0;
    const struct server *server = find_owner(update->value, &index);
    const struct tensors *live = server_job(server)->generation.live;
    struct history *history = &tenancy_of(server)->epoch->chunks[live->numbers[index]];
    require(!history->sum || update->earlier.data == history->sum_at ||
                update->last.data == history->sum_at,
            "a sum of chunk %u is lost", live->numbers[index]);
    struct gradient *sum = update->earlier.data
                               ? join(read_term(history, update->earlier, update->count),
                                      decode(update->last, update->count))
                               : read_term(history, update->last, update->count);
    history->sum_at = history->sum = NULL;
    const struct version *version = advance(tenancy_of(server)->epoch, live->numbers[index], sum);
    bool finite = real->apply(update);
    model_check_stored(live, index, version);
    return finite;
}

const struct kernels *__wrap_kernels_best(void)
{
    static struct kernels spies;
    spies = *real;
    spies.add = spy_add;
    spies.apply = spy_apply;
    return &spies;
}
