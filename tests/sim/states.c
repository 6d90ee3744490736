/* The plain model of a job whose workers hold its variables: a tree of states, each made from its
 * parent by one step. Bytes name their state, so a mix of two shows wherever it turns up. */
#include <math.h>

#include "libworker/core/uploader.h"
#include "proto/base/bf16.h"
#include "tests/sim/loops.h"
#include "tests/sim/model.h"

void fill_bytes(void *to, size_t size, uint64_t key, bool finite)
{
    for (size_t at = 0; at < size; at += sizeof key) {
        uint64_t bits = random_next(&key) & (finite ? 0xBFBFBFBFBFBFBFBF : UINT64_MAX);
        memcpy((uint8_t *)to + at, &bits, min_u64(sizeof bits, size - at));
    }
}

/* ---- States */

struct state *state_create(void)
{
    struct state *state = sim_alloc(sizeof *state);
    state->older = focus->states;
    state->id = state->older ? state->older->id + 1 : 1;
    return focus->states = state;
}

size_t state_rest_bytes(const struct state *state)
{
    return sizeof state->id + state->id * 37 % (SIM_REST_BYTES - sizeof state->id);
}

size_t state_offset(uint32_t variable)
{
    size_t offset = SIM_REST_BYTES;
    for (uint32_t i = 0; i < variable; i++)
        offset += variable_elements(focus->spec.variables[i]) * sizeof(float);
    return offset;
}

/* Now and then the last variable is left out. */
static uint32_t stored_variables(const struct state *state)
{
    return (uint32_t)focus->spec.n_variables - (state->id % 5 == 0);
}

size_t state_write(const struct state *state, uint8_t *to)
{
    size_t size = state_offset((uint32_t)focus->spec.n_variables);
    memset(to, 0, size);
    fill_bytes(to, state_rest_bytes(state), state->id, false);
    fill_bytes(to + SIM_REST_BYTES, state_offset(stored_variables(state)) - SIM_REST_BYTES,
               ~(uint64_t)state->id, false);
    memcpy(to, &state->id, sizeof state->id);
    return size;
}

static struct state *find_state(uint32_t id)
{
    struct state *state = focus->states;
    while (state->older && state->id != id)
        state = state->older;
    return state;
}

struct state *state_read(const uint8_t *bytes, const char *reader)
{
    uint8_t expected[SIM_STATE_BYTES];
    uint32_t id = 0;
    memcpy(&id, bytes, sizeof id);
    struct state *state = find_state(id);
    require(memcmp(bytes, expected, state_write(state, expected)) == 0,
            "%s gets a state that nobody has had", reader);
    return state;
}

struct upload *state_upload(const struct state *state, uint32_t shard_count)
{
    _Alignas(float) uint8_t bytes[SIM_STATE_BYTES];
    const float *values[SIM_VARIABLES] = {0};
    struct error error;
    state_write(state, bytes);
    for (uint32_t i = 0; i < stored_variables(state); i++)
        values[i] = (const float *)(bytes + state_offset(i));
    Pb__Job spec = focus->spec;
    spec.upload = below(UINT32_MAX) << 32 | state->id;
    struct upload *upload =
        upload_create(&spec, shard_count, values, bytes, state_rest_bytes(state), &error);
    if (!upload)
        sim_fail("%s", error.text);
    return upload;
}

struct state *state_check_part(const struct tensors *tensors, struct point point)
{
    uint8_t bytes[SIM_STATE_BYTES];
    struct state *state = find_state((uint32_t)tensors->job.spec->upload);
    state_write(state, bytes);
    /* A slice that was handed back at the very end may be given out again. */
    lw_token between = {.first_sample = (int64_t)point.position,
                        .samples = (int64_t)(state->position - point.position)};
    uint64_t samples[COUNT_OF(state->samples)];
    memcpy(samples, state->samples, sizeof samples);
    require(state->step == point.step && point.position <= state->position &&
                samples_add(samples, &between) && (!state->job || state->job == point.job),
            "shard %u has the state of step %" PRIu64 " at sample %" PRIu64
            " for that of step %" PRIu64 " at %" PRIu64,
            tensors->part.index, state->step, state->position, point.step, point.position);
    for (uint32_t i = 0; i < tensors->chunk_count && !world.unchecked; i++) {
        const struct chunk *chunk = &tensors->layout.chunks[tensors->numbers[i]];
        size_t at =
            (chunk->variable < focus->spec.n_variables ? state_offset(chunk->variable) : 0) +
            (chunk->offset - tensors->layout.variables[chunk->variable].offset) * sizeof(float);
        require(
            memcmp(tensors_chunk(tensors, chunk, 0), bytes + at, chunk->count * sizeof(float)) == 0,
            "chunk %u of shard %u is not of step %" PRIu64, tensors->numbers[i],
            tensors->part.index, point.step);
    }
    return state;
}

/* ---- Steps */

static struct round *find_round(uint64_t stamp, uint64_t step, struct state *before)
{
    struct round *round = focus->rounds_played;
    while (round && (round->stamp != stamp || round->step != step))
        round = round->older;
    if (!round) {
        round = sim_alloc(sizeof *round);
        *round = (struct round){focus->rounds_played, stamp, step, .before = before};
        focus->rounds_played = round;
    }
    return round;
}

struct round *round_begin(uint64_t stamp, uint64_t job, const lw_token *token, struct state *state)
{
    struct round *round = find_round(stamp, (uint64_t)token->step, state);
    require(state->step == round->step && (!state->job || state->job == job),
            "rank %d begins step %" PRIu64 " from a state of step %" PRIu64 ", or of another job",
            token->rank, round->step, state->step);
    if (round->step == 0 && round->count == 0 && focus->left_early)
        round->before = state; /* the first tokens may have been handed back */
    require(round->before == state, "the workers begin step %" PRIu64 " from different states",
            round->step);
    return round;
}

/* Whole numbers that bf16 holds, and whose weighted sums float holds. */
static float element(const struct stake *share, size_t i)
{
    uint64_t key = share->key + i;
    return (float)(random_next(&key) >> 56) - 128;
}

uint32_t round_give(struct round *round, const lw_token *token, uint32_t weight, float *to,
                    size_t count)
{
    uint32_t number = round->count++ % COUNT_OF(round->shares);
    round->shares[number] = (struct stake){*token, weight, below(UINT64_MAX)};
    for (size_t i = 0; i < count; i++)
        to[i] = element(&round->shares[number], i);
    return number;
}

static float mean_without(const struct round *round, uint64_t absent, size_t i, bool narrow)
{
    float sum = 0, total = 0;
    for (uint32_t s = 0; s < round->count; s++) {
        float weight = absent >> s & 1 ? 0 : (float)round->shares[s].weight;
        sum += weight * element(&round->shares[s], i);
        total += weight;
    }
    float mean = total > 0 ? sum / total : 0;
    return narrow ? bf16_to_float(bf16_from_float(mean)) : mean;
}

/* With int8, each of two roundings may add 1/64 of the largest number, and half a unit. */
static bool is_mean_without(const struct round *round, uint64_t absent, const float *mean, size_t i,
                            bool narrow)
{
    if (narrow && focus->spec.wire == WIRE_INT8)
        return fabsf(mean[i] - mean_without(round, absent, i, false)) < 5.2F;
    return mean[i] == mean_without(round, absent, i, narrow);
}

/* A worker that goes may be in some pieces and not in others. One that stays is in all. */
void round_check_mean(const struct round *round, uint32_t own, const float *mean, size_t count)
{
    if (world.unchecked)
        return;
    bool all_stay = !focus->harmed && !focus->left_early, narrow = is_narrowed(count);
    require(!all_stay || round->count == (uint32_t)round->shares[own].token.world,
            "step %" PRIu64 " closes without one of its roster", round->step);
    uint64_t absent = 0, sets = all_stay ? 1 : (uint64_t)1 << round->count, changes = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t tried = 0;
        for (; tried < sets &&
               (absent >> own & 1 || !is_mean_without(round, absent, mean, i, narrow));
             tried++)
            absent = (absent + 1) % sets;
        require(tried < sets, "element %zu of step %" PRIu64 " is no mean of its gradients", i,
                round->step);
        changes += i > 0 && tried > 0;
    }
    sim_cases[CASE_HALF_MEAN] += changes > 0;
}

struct state *round_end(struct round *round, uint64_t job, uint64_t outcome)
{
    if (round->after) {
        require(outcome == round->outcome, "the workers end step %" PRIu64 " with different bits",
                round->step);
        return round->after;
    }
    /* Of those who leave in the same step, one may have completed it and another not. */
    const struct state *tip = focus->tip;
    require(focus->harmed || !tip || tip->job != job || tip == round->before ||
                (focus->left_early && tip->step == round->step + 1),
            "the job goes back to step %" PRIu64 " without a fault", round->step);
    sim_cases[CASE_FORK] += tip && tip->job == job && tip->step > round->step;
    struct state *state = focus->tip = round->after = state_create();
    round->outcome = outcome;
    state->job = job;
    state->step = round->step + 1;
    memcpy(state->samples, round->before->samples, sizeof state->samples);
    for (uint32_t i = 0; i < min_u64(round->count, COUNT_OF(round->shares)); i++)
        require(samples_add(state->samples, &round->shares[i].token),
                "samples from %" PRId64 " are trained on twice",
                round->shares[i].token.first_sample);
    sim_cases[CASE_HELD_STEP]++;
    return state;
}

void state_check_final(struct state *state, uint64_t stamp, struct point end)
{
    require(state->step == end.step && (!state->job || state->job == end.job),
            "a worker takes step %" PRIu64 " for the job's end, which is %" PRIu64, state->step,
            end.step);
    require(end.step == 0 || find_round(stamp, end.step, state)->before == state,
            "the workers end the job with different states");
    bool keeps_all = !focus->left_early ||
                     (focus->spec.total_samples && end.generation == 1 && !focus->orphaned);
    for (uint64_t i = 0; keeps_all && !focus->harmed && i < min_u64(end.position, SIM_SAMPLES); i++)
        require(state->samples[i / 64] >> i % 64 & 1, "sample %" PRIu64 " is lost without a fault",
                i);
}
