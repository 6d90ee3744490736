/* The versions of each chunk: where a generation's first comes from, and who sees which. */
#include "tests/sim/model.h"

#include "psd/job/parts.h"
#include "tests/sim/sets/sets.h"

struct epoch *model_epoch(uint64_t stamp)
{
    struct epoch *epoch = focus->epochs;
    while (epoch && epoch->stamp != stamp)
        epoch = epoch->next;
    if (!epoch) {
        epoch = sim_alloc(sizeof *epoch);
        epoch->stamp = stamp;
        epoch->job = focus;
        epoch->next = focus->epochs;
        focus->epochs = epoch;
    }
    return epoch;
}

struct epoch *model_epoch_of(struct point point)
{
    struct epoch *epoch = focus->epochs;
    while (epoch && (epoch->start.job != point.job || epoch->start.generation != point.generation))
        epoch = epoch->next;
    return point.job ? epoch : NULL;
}

unsigned model_job_count(void)
{
    uint64_t job = 0;
    for (const struct epoch *epoch = focus->epochs; epoch; epoch = epoch->next) {
        if (job && epoch->start.job && epoch->start.job != job)
            return 2;
        job = job ? job : epoch->start.job;
    }
    return job != 0;
}

float model_initial(uint32_t origin, uint64_t offset)
{
    uint64_t state = (uint64_t)origin << 32 | offset;
    return 1 + (float)(random_next(&state) >> 44) / (1 << 16);
}

struct version *version_add(struct epoch *epoch, uint32_t chunk, const struct version *parent)
{
    struct version *version = sim_alloc(sizeof *version);
    if (parent) {
        memcpy(version->arrays, parent->arrays, sizeof version->arrays);
        version->updates = parent->updates;
        version->origin = parent->origin;
    }
    version->parent = parent;
    version->epoch = epoch;
    version->older = focus->versions[chunk];
    focus->versions[chunk] = epoch->chunks[chunk].newest = version;
    return version;
}

bool samples_add(uint64_t *set, const lw_token *token)
{
    bool fresh = true;
    for (int64_t i = token->first_sample;
         i < token->first_sample + token->samples && i < SIM_SAMPLES; i++) {
        fresh &= !(set[i / 64] >> i % 64 & 1);
        set[i / 64] |= (uint64_t)1 << i % 64;
    }
    return fresh;
}

/* ---- Comparing bits */

static bool same_bits(float a, float b)
{
    return memcmp(&(float[]){a}, &(float[]){b}, sizeof a) == 0; // NOLINT: the bits are meant
}

static bool holds(const struct version *version, uint32_t chunk, const float *values, bool exact)
{
    for (uint32_t i = 0; i < focus->layout->chunks[chunk].count; i++) {
        if (!same_bits(values[i], exact ? version->arrays[0][i] : version->shown[i]))
            return false;
    }
    return true;
}

static bool is_stored(const struct tensors *tensors, uint32_t index, const struct version *version)
{
    const struct chunk *chunk = &tensors->layout.chunks[tensors->numbers[index]];
    for (unsigned i = 0; version && i < tensors_chunk_arrays(tensors, chunk); i++) {
        if (memcmp(tensors_chunk(tensors, chunk, i), version->arrays[i],
                   chunk->count * sizeof(float)) != 0)
            return false;
    }
    return version && tensors->updates[index] == version->updates;
}

void model_check_stored(const struct tensors *tensors, uint32_t index,
                        const struct version *version)
{
    require(is_stored(tensors, index, version),
            "chunk %u of shard %u is not what step %" PRIu64 " starts from",
            tensors->numbers[index], tensors->part.index, tensors->part.point.step);
}

/* ---- The start of a generation */

static uint32_t initial_origin(uint32_t chunk, const float *values)
{
    const struct chunk *where = &focus->layout->chunks[chunk];
    for (uint32_t origin = 1; origin <= focus->started; origin++) {
        uint32_t i = 0;
        while (i < where->count && values[i] == model_initial(origin, where->offset + i))
            i++;
        if (i == where->count)
            return origin;
    }
    return 0;
}

/* A worker may have lost its shard within a frame. Its chunk is then one version up to some
 * element, and another after it. Returns the oldest that is the same throughout, or NULL if there
 * is none, or if two generations look alike: through bf16, or an adaptive first update, which keeps
 * only signs. */
static const struct version *find_seed(uint64_t job, uint32_t chunk, const float *values)
{
    uint32_t count = focus->layout->chunks[chunk].count, found = 0;
    const struct version *source = NULL;
    enum optimizer_kind kind = focus->layout->chunks[chunk].updater.kind;
    bool ambiguous = false, updated = false;
    for (const struct version *version = focus->versions[chunk]; version;
         version = version->older) {
        uint32_t same = 0;
        for (uint32_t i = 0; i < count && version->epoch->start.job == job; i++)
            same |= (uint32_t)(same_bits(values[i], version->arrays[0][i]) ||
                               same_bits(values[i], version->shown[i]))
                    << i;
        if ((uint32_t)__builtin_popcount(same) == count) {
            bool coarse =
                focus->spec.wire || (updated && version->gradients && version->updates == 1);
            ambiguous |= coarse && source && source->epoch != version->epoch;
            updated |= version->gradients && kind != OPTIMIZER_SGD && kind != OPTIMIZER_ASSIGN;
            source = version;
        }
        found |= same;
    }
    require((uint32_t)__builtin_popcount(found) + 1 >= count,
            "chunk %u is seeded with values that the job never had", chunk);
    return ambiguous ? NULL : source;
}

static struct version *first_version(const struct server *server, struct epoch *epoch,
                                     uint32_t index)
{
    const struct job_parts *shard = server_job(server);
    uint32_t chunk = shard->generation.live->numbers[index];
    const struct chunk *where = &focus->layout->chunks[chunk];
    const float *values = shard->generation.live->arrays[0] + where->shard_offset;
    const struct version *stored =
        shard->generation.restored.job ? disk_version(shard->generation.restored, chunk) : NULL;
    if (stored) /* an initial file has none */
        return version_add(epoch, chunk, stored);
    if (tenancy_of(server)->epoch)
        return version_add(epoch, chunk, tenancy_of(server)->epoch->chunks[chunk].newest);
    const struct version *parent = NULL;
    bool anchor = chunk_is_anchor(chunk); /* one number says too little of its origin */
    uint32_t origin = anchor ? 0 : initial_origin(chunk, values);
    if (!anchor && (!origin || epoch->start.step > 0))
        parent = find_seed(epoch->start.job, chunk, values);
    struct version *version = version_add(epoch, chunk, parent);
    memset(version->arrays, 0, sizeof version->arrays);
    memcpy(version->arrays[0], values, where->count * sizeof *values);
    for (uint32_t i = 0; where->updater.kind == OPTIMIZER_ADAGRAD && i < where->count; i++)
        version->arrays[1][i] =
            (float)spec_optimizer(&focus->spec, focus->spec.variables[where->variable]->group)
                .initial_sum;
    version->updates = 0;
    version->origin = origin ? origin : version->origin;
    return version;
}

static void begin_history(const struct server *server, struct epoch *epoch, uint32_t index)
{
    uint32_t chunk = server_job(server)->generation.live->numbers[index];
    if (!model_follows(chunk))
        return;
    struct version *version = first_version(server, epoch, index);
    version->number = version->seen_until = epoch->start.step;
    rounding_show(version, NULL, chunk);
    model_check_stored(server_job(server)->generation.live, index, version);
    epoch->origin = epoch->origin ? epoch->origin : version->origin;
    require(!version->origin || version->origin == epoch->origin,
            "the job mixes the initial values of workers %u and %u", version->origin,
            epoch->origin);
    uint64_t *counted = epoch->chunks[chunk].counted = sim_alloc(SIM_SAMPLES / 8);
    for (const struct version *past = version; past; past = past->parent) {
        for (const struct gradient *part = past->gradients; part; part = part->next)
            samples_add(counted, &part->turn->token);
    }
}

/* All shards ran the generation with that worker, so there was nothing to recover. */
static bool was_sound(const struct server *server)
{
    for (uint32_t i = 0; i < world.shard_count; i++) {
        const struct server *other = world.servers[i];
        if (other != server &&
            (!other || tenancy_of(other)->epoch != tenancy_of(server)->epoch ||
             !roster_find(&server_job(other)->roster, tenancy_of(server)->worker)))
            return false;
    }
    return tenancy_of(server)->epoch && tenancy_of(server)->worker;
}

void model_watch(struct server *server)
{
    const struct job_parts *shard = server_job(server);
    if (spec_has_calls(&focus->spec) && generation_runs(&shard->generation))
        model_epoch(shard->generation.stamp)->start = shard->generation.start;
    if (world.unchecked || spec_has_calls(&focus->spec) ||
        (tenancy_of(server)->epoch && tenancy_of(server)->epoch->stamp == shard->generation.stamp))
        return;
    require(!shard->generation.stamp || !was_sound(server),
            "shard %u breaks off a sound job under worker %u", server->index,
            tenancy_of(server)->worker);
    if (!generation_runs(&shard->generation)) {
        struct point was =
            tenancy_of(server)->epoch ? tenancy_of(server)->epoch->start : (struct point){0};
        /* A worker's values may replace those that an interrupted recovery has left. */
        bool outdated = was.generation > 1 &&
                        (was.step + 1 < shard->generation.start.step ||
                         (tenancy_of(server)->seeded && was.step == shard->generation.start.step));
        require(!was.job || was.job != shard->generation.start.job || world.checkpoints ||
                    outdated || ((world.tight || was.generation == 1) && !tenancy_of(server)->used),
                "shard %u drops its values, and has no checkpoint", server->index);
        tenancy_of(server)->epoch = NULL;
        return;
    }
    struct epoch *epoch = model_epoch(shard->generation.stamp);
    epoch->start = shard->generation.start;
    for (uint32_t i = 0; i < shard->generation.live->chunk_count; i++)
        begin_history(server, epoch, i);
    if (focus->tables)
        sheets_begin(server, epoch);
    tenancy_of(server)->seeded = !tenancy_of(server)->epoch;
    tenancy_of(server)->epoch = epoch;
}

/* ---- Reading */

const struct version *model_version_at(struct epoch *epoch, uint32_t chunk, uint64_t step)
{
    struct version *newest = epoch->chunks[chunk].newest;
    if (newest && newest->number <= step)
        newest->seen_until = max_u64(newest->seen_until, step);
    const struct version *version = newest;
    while (version && version->epoch == epoch && version->number > step)
        version = version->parent;
    return version && version->epoch == epoch ? version : NULL;
}

static const struct version *find_version(const struct epoch *epoch, uint32_t chunk,
                                          const float *values, bool exact)
{
    const struct version *version = epoch->chunks[chunk].newest;
    while (version && version->epoch == epoch && !holds(version, chunk, values, exact))
        version = version->parent;
    return version && version->epoch == epoch ? version : NULL;
}

const struct version *model_read(const struct turn *turn, uint32_t chunk, const float *values,
                                 bool late)
{
    if (world.unchecked)
        return NULL;
    const struct version *version =
        focus->spec.async || late
            ? find_version(turn->epoch, chunk, values, turn->worker == 0)
            : model_version_at(turn->epoch, chunk, (uint64_t)turn->token.step);
    require(version && holds(version, chunk, values, turn->worker == 0),
            "worker %u sees wrong or torn values of chunk %u in step %" PRId64, turn->worker, chunk,
            turn->token.step);
    return version;
}

const struct version *model_read_final(struct epoch *epoch, uint32_t chunk, const float *values,
                                       uint64_t step)
{
    if (world.unchecked)
        return NULL;
    /* In async mode, a gradient of a worker that was given up may still be on its way. */
    const struct version *version = focus->spec.async && focus->harmed
                                        ? find_version(epoch, chunk, values, true)
                                        : model_version_at(epoch, chunk, UINT64_MAX);
    require(version && holds(version, chunk, values, true) &&
                (focus->spec.async || version->number <= step),
            "a worker's final values of chunk %u are wrong", chunk);
    return version;
}

void model_check_exported(struct epoch *epoch, uint32_t chunk, const float *values, uint64_t step)
{
    const struct version *version = focus->spec.async ? find_version(epoch, chunk, values, true)
                                                      : model_version_at(epoch, chunk, step);
    require(version && holds(version, chunk, values, true),
            "the export of chunk %u is not of step %" PRIu64, chunk, step);
}

const struct version *model_snapshot(struct epoch *epoch, const struct tensors *tensors,
                                     uint32_t index)
{
    uint32_t chunk = tensors->numbers[index];
    const struct version *version = epoch->chunks[chunk].newest;
    if (!focus->spec.async)
        version = model_version_at(epoch, chunk, tensors->part.point.step);
    while (focus->spec.async && version && !is_stored(tensors, index, version))
        version = version->parent;
    model_check_stored(tensors, index, version);
    return version;
}

/* ---- The data stream */

void model_use(struct turn *turn)
{
    if (world.sets) {
        lineage_use(turn);
        return;
    }
    require(world.unchecked || turn->used || samples_add(turn->epoch->used, &turn->token) ||
                focus->harmed,
            "samples from %" PRId64 " are trained on twice", turn->token.first_sample);
    turn->used = true;
}

void model_check_end(const struct epoch *epoch, uint64_t position)
{
    if (world.sets) {
        lineage_check_end(epoch, position);
        return;
    }
    /* A job that is counted in steps may have none left for a slice that was handed back. */
    if (world.unchecked || focus->harmed || focus->spec.aggregate ||
        (!focus->spec.total_samples && focus->left_early))
        return;
    for (uint64_t i = epoch->start.position; i < min_u64(position, SIM_SAMPLES); i++)
        require(epoch->used[i / 64] >> i % 64 & 1, "sample %" PRIu64 " is lost without a fault", i);
}
