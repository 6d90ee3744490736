/* Every version that a chunk has had on any shard, as a tree. The optimizer's kernel is shown its
 * input, so each update must start from a known version and have a sum of known gradients. What the
 * workers see of a lineage must lie on one branch. */
#include "proto/base/bf16.h"
#include "psd/optimizer/optimizer.h"
#include "tests/sim/sets/sets.h"

#define MOST_GRADIENTS 512 /* of a chunk in a lineage */
#define MOST_TERMS 10      /* of a step */
#define JOB_CHUNKS (SIM_VARIABLES * SIM_VARIABLE_CHUNKS)

struct gradient_set {
    uint64_t words[MOST_GRADIENTS / 64];
};

struct node {
    struct version version;
    const struct lineage *lineage; /* of its last update */
    struct gradient_set has;       /* of that lineage, by serial */
    const struct gradient *last;
    uint64_t samples[1024 / 64]; /* the first, of all its ancestors too */
};

/* One chunk in one lineage. */
struct trail {
    struct gradient *gradients[MOST_GRADIENTS];
    uint32_t count;
    struct sighting {
        struct sighting *older;
        const struct node *node;
        uint64_t version;
    } * sightings;
};

#define EACH_NODE(node, chunk)                                                                     \
    for (const struct node *(node) = (const struct node *)focus->versions[chunk]; (node);          \
         (node) = (const struct node *)(node)->version.older)

static struct trail *trail_of(struct lineage *lineage, uint32_t chunk)
{
    if (!lineage->trails[chunk])
        lineage->trails[chunk] = sim_alloc(sizeof(struct trail));
    return lineage->trails[chunk];
}

static struct gradient_set set_in(const struct node *node, const struct lineage *lineage)
{
    return node->lineage == lineage ? node->has : (struct gradient_set){0};
}

static bool set_has(struct gradient_set set, uint32_t serial)
{
    return set.words[serial / 64] >> serial % 64 & 1;
}

static bool is_within(struct gradient_set part, struct gradient_set whole)
{
    uint64_t beyond = 0;
    for (size_t i = 0; i < COUNT_OF(part.words); i++)
        beyond |= part.words[i] & ~whole.words[i];
    return !beyond;
}

/* ---- Gradients */

/* Whole numbers that bf16 holds. The first names the chunk, in every mean too. */
static float element(const struct gradient *gradient, uint32_t i)
{
    uint64_t key =
        gradient->turn->begun_us << 24 ^ gradient->serial << 12 ^ gradient->chunk << 5 ^ i;
    return i == 0 ? (float)(1 + gradient->chunk + JOB_CHUNKS * (focus - world.jobs))
                  : (float)(random_next(&key) >> 56) - 128;
}

struct gradient *tree_push(struct turn *turn, uint32_t chunk, const struct version *basis,
                           float *to)
{
    if (chunk > focus->layout->first_anchor) {
        *to = 0;
        return NULL;
    }
    struct gradient *gradient = sim_alloc(sizeof *gradient);
    *gradient = (struct gradient){turn, basis, .chunk = chunk, .finite = !turn->broken};
    if (chunk_is_anchor(chunk)) {
        *to = 0;
        if (gradient->finite)
            guesses_add_turn(turn);
        return gradient;
    }
    struct trail *trail = trail_of(turn->epoch->lineage, chunk);
    if (trail->count == MOST_GRADIENTS)
        sim_fail("the job takes far more steps than it has");
    gradient->serial = trail->count;
    trail->gradients[trail->count++] = gradient;
    for (uint32_t i = 0; i < focus->layout->chunks[chunk].count; i++)
        to[i] = element(gradient, i);
    return gradient;
}

/* ---- Comparing bits */

static bool is_narrowed_chunk(uint32_t chunk)
{
    return focus->spec.wire && focus->layout->chunks[chunk].kind == VARIABLE_TRAINED;
}

static float narrowed(float value)
{
    return bf16_to_float(bf16_from_float(value));
}

/* Unless `exact`, as far as a worker can tell. */
static bool look_alike(uint32_t chunk, const float *one, const float *other, bool exact)
{
    bool narrow = !exact && is_narrowed_chunk(chunk);
    for (uint32_t i = 0; i < focus->layout->chunks[chunk].count; i++) {
        if (narrow ? narrowed(one[i]) != narrowed(other[i]) : one[i] != other[i])
            return false;
    }
    return true;
}

static bool is_state(const struct node *node, uint32_t chunk, const float *const *arrays,
                     uint64_t updates)
{
    bool same = node->version.updates == updates;
    unsigned last = focus->layout->chunks[chunk].updater.arrays;
    for (unsigned i = 0; same && i <= last && i < MAX_TENSOR_ARRAYS; i++)
        same = look_alike(chunk, node->version.arrays[i], arrays[i], true);
    return same;
}

/* ---- Roots */

/* Or have gone on from a checkpoint of one that was. */
static bool may_be_seeded(const struct lineage *lineage)
{
    bool seeded = false;
    for (const struct epoch *each = focus->epochs; each; each = each->next)
        seeded |= each->seeded && each->start.job == lineage->start.job;
    return seeded;
}

static struct node *add_node(uint32_t chunk, const struct node *like)
{
    struct node *node = sim_alloc(sizeof *node);
    *node = *like;
    node->version.older = focus->versions[chunk];
    focus->versions[chunk] = &node->version;
    return node;
}

/* Those values, before any update. */
static struct node root_of(uint32_t chunk, const float *values)
{
    const struct chunk *where = &focus->layout->chunks[chunk];
    struct node root = {0};
    memcpy(root.version.arrays[0], values, where->count * sizeof *values);
    for (uint32_t i = 0; where->updater.kind == OPTIMIZER_ADAGRAD && i < where->count; i++)
        root.version.arrays[1][i] =
            (float)spec_optimizer(&focus->spec, focus->spec.variables[where->variable]->group)
                .initial_sum;
    return root;
}

/* Adds the root that is some worker's initial values, if these are. */
static bool add_initial(const struct epoch *epoch, uint32_t chunk, const float *values)
{
    const struct chunk *where = &focus->layout->chunks[chunk];
    float initial[SIM_CHUNK_ELEMENTS] = {0};
    for (uint32_t origin = 1; origin <= focus->started; origin++) {
        for (uint32_t i = 0; i < where->count; i++)
            initial[i] = model_initial(origin, where->offset + i);
        if (!look_alike(chunk, initial, values, false))
            continue;
        struct node root = root_of(chunk, initial);
        root.version.epoch = epoch;
        add_node(chunk, &root);
        return true;
    }
    return false;
}

/* ---- Updates */

struct sum {
    uint32_t chunk, count;
    const struct gradient *terms[MOST_TERMS];
    float numbers[SIM_CHUNK_ELEMENTS], weight;
};

static float term_at(struct term term, uint32_t i)
{
    return !term.data  ? 0
           : term.bf16 ? term.weight * bf16_to_float(((const uint16_t *)term.data)[i])
                       : term.weight * ((const float *)term.data)[i];
}

/* One gradient may come with its weight or without. */
static float weight_in(const struct sum *sum, uint32_t term)
{
    return sum->count > 1 ? (float)sum->terms[term]->turn->weight : sum->weight;
}

static bool adds_up(const struct sum *sum)
{
    float weight = 0;
    for (uint32_t term = 0; term < sum->count; term++)
        weight += weight_in(sum, term);
    bool same = weight == sum->weight;
    for (uint32_t i = 1; same && i < focus->layout->chunks[sum->chunk].count; i++) {
        float number = 0;
        for (uint32_t term = 0; term < sum->count; term++)
            number += weight_in(sum, term) * element(sum->terms[term], i);
        same = number == sum->numbers[i];
    }
    return same;
}

/* Tries that gradient with each choice of the earlier ones of its step. */
static bool find_terms_with(struct sum *sum, const struct trail *trail, uint32_t newest)
{
    const struct gradient *last = trail->gradients[newest], *others[MOST_TERMS - 1];
    uint32_t count = 0;
    for (uint32_t i = newest; i-- > 0 && !focus->spec.async && count < COUNT_OF(others);) {
        const struct gradient *other = trail->gradients[i];
        if (other->finite && other->turn->token.step == last->turn->token.step &&
            other->turn->epoch == last->turn->epoch)
            others[count++] = other;
    }
    for (uint32_t choice = 1U << count; last->finite && choice-- > 0;) {
        sum->count = 0;
        sum->terms[sum->count++] = last;
        for (uint32_t i = 0; i < count; i++) {
            if (choice >> i & 1)
                sum->terms[sum->count++] = others[i];
        }
        if (adds_up(sum))
            return true;
    }
    return false;
}

/* Gives its job the focus. */
static void read_sum(struct sum *sum, const struct update *update)
{
    for (uint32_t i = 0; i < update->count; i++)
        sum->numbers[i] = term_at(update->earlier, i) + term_at(update->last, i);
    sum->weight = update->total_weight;
    float name = sum->numbers[0] / sum->weight - 1;
    if (name >= 0 && name < (float)(JOB_CHUNKS * world.job_count)) {
        focus = &world.jobs[(uint32_t)name / JOB_CHUNKS];
        sum->chunk = (uint32_t)name % JOB_CHUNKS;
        for (const struct lineage *lineage = focus->lineage; lineage; lineage = lineage->older) {
            const struct trail *trail = lineage->trails[sum->chunk];
            for (uint32_t i = trail ? trail->count : 0; i-- > 0;) {
                if (find_terms_with(sum, trail, i))
                    return;
            }
        }
    }
    sim_fail("a shard applies something that is no mean of whole gradients of one step");
}

/* NULL if the sum may be applied to that version. */
static const char *add_terms(struct node *child, const struct node *parent, const struct sum *sum)
{
    const struct turn *first = sum->terms[0]->turn;
    *child = *parent;
    child->lineage = first->epoch->lineage;
    child->has = set_in(parent, child->lineage);
    child->last = sum->terms[0];
    child->version.epoch = first->epoch;
    child->version.number = focus->spec.async ? 0 : (uint64_t)first->token.step + 1;
    if (!focus->spec.async && child->version.number <= parent->version.number)
        return "is of a step that the chunk is past";
    if (focus->spec.aggregate && sum->count > focus->spec.aggregate)
        return "is one too many";
    for (uint32_t i = 0; i < sum->count; i++) {
        const struct gradient *term = sum->terms[i];
        lw_token token = term->turn->token;
        if (set_has(child->has, term->serial))
            return "counts twice";
        child->has.words[term->serial / 64] |= (uint64_t)1 << term->serial % 64;
        if (token.first_sample + token.samples < 1024 && !samples_add(child->samples, &token))
            return "has samples that count twice";
        if (!focus->spec.async && term->basis &&
            !look_alike(sum->chunk, term->basis->arrays[0], parent->version.arrays[0], false))
            return "is of another version";
    }
    return NULL;
}

/* With the tuning of the longest-serving contributor. */
static void compute(struct node *child, const struct sum *sum, const struct kernels *real)
{
    const struct chunk *chunk = &focus->layout->chunks[sum->chunk];
    const struct turn *oldest = sum->terms[0]->turn;
    for (uint32_t i = 1; i < sum->count; i++)
        oldest = sum->terms[i]->turn->worker < oldest->worker ? sum->terms[i]->turn : oldest;
    float mean[SIM_CHUNK_ELEMENTS];
    for (uint32_t i = 0; i < chunk->count; i++)
        mean[i] = sum->count > 1 ? sum->numbers[i] : element(sum->terms[0], i);
    struct version *version = &child->version;
    real->apply(&(struct update){
        .kind = chunk->updater.kind,
        .tuning = &oldest->tunings[focus->spec.variables[chunk->variable]->group],
        .number = ++version->updates,
        .last = {mean, 1, false},
        .total_weight = sum->count > 1 ? sum->weight : 1,
        .value = version->arrays[0],
        .state = {version->arrays[1], version->arrays[2]},
        .count = chunk->count,
    });
}

static void add_child(const struct node *child, uint32_t chunk)
{
    const struct version *version = &child->version;
    const float *const arrays[] = {version->arrays[0], version->arrays[1], version->arrays[2]};
    bool forks = false;
    EACH_NODE(node, chunk)
    {
        if (node->lineage != child->lineage || node->version.updates != version->updates)
            continue;
        if (is_state(node, chunk, arrays, version->updates) && is_within(node->has, child->has) &&
            is_within(child->has, node->has)) {
            sim_cases[CASE_COPIED]++;
            return;
        }
        forks = true;
    }
    sim_cases[CASE_CLOSED_AGAIN] += forks;
    add_node(chunk, child);
}

/* Two branches may have come to the same bits, so each that has them grows. */
bool tree_apply(const struct kernels *real, const struct update *update)
{
    if (update->count == 1 /* an anchor */ || world.unchecked)
        return real->apply(update);
    struct sum sum = {0};
    read_sum(&sum, update);
    const struct turn *turn = sum.terms[0]->turn;
    const float *const arrays[] = {update->value, update->state[0], update->state[1]};
    bool known = false;
    EACH_NODE(node, sum.chunk)
    known |= is_state(node, sum.chunk, arrays, update->number - 1);
    if (!known && update->number == 1 && may_be_seeded(turn->epoch->lineage)) {
        struct node root = root_of(sum.chunk, update->value);
        add_node(sum.chunk, &root);
    }
    const char *objection = "is applied to values or optimizer state that the chunk never had";
    struct node child, result = {0};
    EACH_NODE(node, sum.chunk)
    {
        if (!is_state(node, sum.chunk, arrays, update->number - 1) ||
            (objection = add_terms(&child, node, &sum)))
            continue;
        compute(&child, &sum, real);
        add_child(&child, sum.chunk);
        result = child;
    }
    if (!result.last)
        sim_fail("a gradient of chunk %u in step %" PRId64 " %s", sum.chunk, turn->token.step,
                 objection);
    if (sim_verbosity > 1)
        trace("chunk %u gets %u gradients of step %" PRId64, sum.chunk, sum.count,
              turn->token.step);
    bool finite = real->apply(update);
    require(is_state(&result, sum.chunk, arrays, update->number),
            "step %" PRId64 " of chunk %u is not the plain optimizer's", turn->token.step,
            sum.chunk);
    return finite;
}

/* ---- What workers see */

static bool agrees(const struct sighting *one, const struct sighting *other,
                   const struct lineage *lineage, uint32_t chunk)
{
    struct gradient_set a = set_in(one->node, lineage), b = set_in(other->node, lineage);
    bool no_more = is_within(a, b), no_less = is_within(b, a);
    if (no_more && no_less)
        return look_alike(chunk, one->node->version.arrays[0], other->node->version.arrays[0],
                          false);
    if (focus->spec.async)
        return no_more || no_less;
    const struct sighting *earlier = no_more ? one : other, *later = no_more ? other : one;
    return (no_more || no_less) && later->node->version.number > earlier->version;
}

static bool fits(const struct sighting *sighting, struct lineage *lineage, uint32_t chunk)
{
    bool fitting = focus->spec.async || sighting->node->version.number <= sighting->version;
    for (const struct sighting *other = trail_of(lineage, chunk)->sightings; other && fitting;
         other = other->older)
        fitting = agrees(sighting, other, lineage, chunk);
    return fitting;
}

static void note_sighting(struct sighting sighting, struct lineage *lineage, uint32_t chunk)
{
    struct trail *trail = trail_of(lineage, chunk);
    if (sighting.node->lineage == lineage)
        lineage_note_counted(sighting.node->last);
    if (trail->sightings && trail->sightings->node == sighting.node) {
        trail->sightings->version = max_u64(trail->sightings->version, sighting.version);
        return;
    }
    sighting.older = trail->sightings;
    *(trail->sightings = sim_alloc(sizeof sighting)) = sighting;
}

void tree_note_resumption(const struct lineage *lineage, uint64_t step)
{
    for (uint32_t chunk = 0; chunk < SIM_CHUNKS; chunk++) {
        const struct trail *trail = lineage->trails[chunk];
        for (struct sighting *each = trail ? trail->sightings : NULL; each; each = each->older)
            each->version = min_u64(each->version, step);
    }
}

/* An async push that was on its way to a lost owner may have counted, and so is not sent again.
 * And a lost owner may have evicted a worker, which never heard of that. */
static bool may_drop_gradients(void)
{
    return focus->spec.aggregate || focus->spec.async + focus->taken_over + focus->harmed >= 2;
}

/* With the workers spared, a job ends as a quiet run does. */
static void check_all_count(const struct node *node, struct lineage *lineage, uint32_t chunk)
{
    const struct trail *trail = trail_of(lineage, chunk);
    for (uint32_t i = 0; i < trail->count; i++) {
        const struct turn *turn = trail->gradients[i]->turn;
        require(!trail->gradients[i]->finite || set_has(set_in(node, lineage), i),
                "the job ends without worker %u's gradient of chunk %u in step %" PRId64,
                turn->worker, chunk, turn->token.step);
    }
    sim_cases[CASE_QUIET_BITS] +=
        focus->steady && focus->spec.deterministic && focus->taken_over && chunk == 0;
}

const struct version *tree_read(const struct turn *turn, uint32_t chunk, const float *values,
                                uint64_t version, bool final)
{
    struct lineage *lineage = turn->epoch->lineage;
    if (chunk_is_anchor(chunk) || !lineage || world.unchecked)
        return NULL;
    const struct node *found = NULL;
    bool known = false, unique = true;
    version = final ? UINT64_MAX - 1 : version;
    version = final && focus->harmed && focus->spec.async ? 0 : version;
    do {
        EACH_NODE(node, chunk)
        {
            if (!look_alike(chunk, node->version.arrays[0], values, final && !lineage->seeded))
                continue;
            known = true;
            if (!fits(&(struct sighting){NULL, node, version}, lineage, chunk))
                continue;
            unique &= !found;
            found = found ? found : node;
        }
    } while (!known && (known = add_initial(turn->epoch, chunk, values)));
    if (!known && may_be_seeded(lineage)) /* a worker's values may be torn */
        return NULL;
    if (!found && known && cluster.went_back)
        return NULL;
    if (!found)
        sim_fail("in step %" PRId64 " worker %u sees values of chunk %u that %s", turn->token.step,
                 turn->worker, chunk,
                 known ? "contradict what has been seen" : "no shard has made");
    if (unique)
        note_sighting((struct sighting){NULL, found, version}, lineage, chunk);
    if (final && !focus->harmed && !may_drop_gradients() && turn->worker)
        check_all_count(found, lineage, chunk);
    return &found->version;
}

void tree_check_counted(const struct gradient *gradient, const struct version *seen)
{
    struct turn *turn = gradient->turn;
    if (!gradient->finite || may_drop_gradients() || world.unchecked)
        return;
    if (chunk_is_anchor(gradient->chunk)) {
        turn->sure_serial = ++sheet_serial;
        return;
    }
    EACH_NODE(node, gradient->chunk)
    {
        if (set_has(set_in(node, turn->epoch->lineage), gradient->serial) &&
            (!seen || look_alike(gradient->chunk, node->version.arrays[0], seen->arrays[0], false)))
            return;
    }
    sim_fail("worker %u's gradient of chunk %u in step %" PRId64 " does not count", turn->worker,
             gradient->chunk, turn->token.step);
}

void tree_check_stored(const struct tensors *tensors)
{
    for (uint32_t i = 0; i < tensors->chunk_count && !chunk_is_anchor(tensors->numbers[i]); i++) {
        uint32_t chunk = tensors->numbers[i];
        const struct chunk *where = &tensors->layout.chunks[chunk];
        const float *arrays[MAX_TENSOR_ARRAYS];
        for (unsigned k = 0; k < MAX_TENSOR_ARRAYS; k++)
            arrays[k] =
                tensors_chunk(tensors, where, k < tensors_chunk_arrays(tensors, where) ? k : 0);
        bool known = tensors->updates[i] == 0;
        EACH_NODE(node, chunk)
        known = known || (node->version.number <= tensors->part.point.step &&
                          is_state(node, chunk, arrays, tensors->updates[i]));
        require(known, "the checkpoint of step %" PRIu64 " has no version of chunk %u",
                tensors->part.point.step, chunk);
    }
}
