/* The sheets of each lane: where a generation's first comes from, and what a step or an import
 * makes of one. */
#include "psd/job/parts.h"
#include "psd/lane/row_step.h"
#include "psd/table/variants.h"
#include "tests/sim/tables.h"

#define MOST_USES 127

/* The linker sends the lanes' calls to the second of each pair. */
// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(row_step_close) __real_row_step_close, __wrap_row_step_close;
__typeof__(shelf_set) __real_shelf_set, __wrap_shelf_set;
// NOLINTEND(bugprone-reserved-identifier)

uint64_t sheet_serial;

/* A lane whose rows change. */
struct change {
    struct shelf *shelf;
    struct epoch *epoch;
    uint32_t shard, lane;
    uint64_t refusals; /* the shelf's count before, and then how many have come */
    struct sheet found;
    struct sheet *sheet;
    uint64_t step;
};

uint32_t sheet_lane(const struct epoch *epoch, uint32_t section)
{
    uint32_t count = epoch->shard_count, shard = section_shard(section, count);
    uint32_t lane_count = epoch->lane_counts[shard]; /* 0 until that shard has begun */
    return shard + count * (lane_count ? section_lane(section, count, lane_count) : 0);
}

const struct row *row_at(const struct row *row, uint32_t table, uint64_t step)
{
    uint64_t max_age = focus->spec.tables[table]->max_age;
    return row && max_age && step > row->step + max_age ? NULL : row;
}

static struct sheet *add_sheet(struct epoch *epoch, uint32_t lane, const struct sheet *like)
{
    struct sheet *sheet = sim_alloc(sizeof *sheet);
    if (like)
        *sheet = *like;
    sheet->older = epoch->sheets[lane];
    sheet->version = epoch->chunks[focus->layout->first_anchor + lane].newest;
    sheet->serial = ++sheet_serial;
    epoch->sheets[lane] = sheet;
    return sheet;
}

static void check_shelf(struct change *change, const char *when)
{
    struct comparison how = {change->epoch, change->shard, .step = change->step};
    require(inventory_matches(&change->found, change->sheet, change->lane, &how),
            "%s step %" PRIu64 " on shard %u, %s", when, change->step, change->shard,
            how.difference.text);
}

/* ---- The start of a generation */

/* A lane goes on with the highest count of steps in its shard's part. Rows that a worker has dealt
 * come with the highest of all parts. */
static uint64_t restored_updates(const struct change *change, struct point point, uint32_t table)
{
    const struct sheet *own = disk_sheet(point, change->shard);
    if (own && own->updates[table] == change->found.updates[table])
        return own->updates[table];
    uint64_t highest = 0;
    for (uint32_t section = 0; section < SIM_SHARDS; section++) {
        const struct sheet *part = disk_sheet(point, section);
        highest = max_u64(highest, part ? part->updates[table] : 0);
    }
    return highest;
}

static void restore(struct change *change, struct point point)
{
    for (uint32_t table = 0; table < focus->spec.n_tables; table++) {
        change->sheet->updates[table] = restored_updates(change, point, table);
        for (uint32_t key = 0; key < SIM_KEYS; key++) {
            uint32_t section = focus->tables[table].sections[key];
            if (sheet_lane(change->epoch, section) != change->lane)
                continue;
            const struct sheet *part = disk_sheet(point, section);
            const struct row *row = part ? part->rows[table][key] : NULL;
            change->sheet->rows[table][key] = row;
            sim_cases[CASE_ROW_RESTORED] += row != NULL;
            sim_cases[CASE_ROW_REDEALT] +=
                row && part->version->epoch->shard_count != world.shard_count;
        }
    }
}

void sheets_begin(const struct server *server, struct epoch *epoch)
{
    const struct generation *generation = &server_job(server)->generation;
    const struct epoch *kept = generation->restored.job ? NULL : tenancy_of(server)->epoch;
    require(generation->restored.job || kept || epoch->start.step == 0,
            "shard %u goes on at step %" PRIu64 " without rows", server->index, epoch->start.step);
    epoch->shard_count = world.shard_count;
    epoch->lane_counts[server->index] = generation->shelves->count;
    for (uint32_t i = 0; i < generation->shelves->count; i++) {
        struct change change = {generation->shelves->each[i], epoch, server->index,
                                server->index + i * world.shard_count, .step = epoch->start.step};
        change.sheet = add_sheet(epoch, change.lane, kept ? kept->sheets[change.lane] : NULL);
        inventory_take(&change.found, change.shelf);
        if (generation->restored.job)
            restore(&change, generation->restored);
        check_shelf(&change, "as a generation begins at");
    }
}

/* ---- Changes */

/* Gives its job the focus. */
static struct change begin_change(struct shelf *shelf)
{
    for (uint32_t i = 0; i < world.shard_count * world.job_count; i++) {
        const struct server *server = world.servers[i / world.job_count];
        focus = &world.jobs[i % world.job_count];
        const struct shelves *shelves = server ? server_job(server)->generation.shelves : NULL;
        for (uint32_t k = 0; shelves && k < shelves->count; k++) {
            if (shelves->each[k] == shelf)
                return (struct change){shelf, tenancy_of(server)->epoch, server->index,
                                       server->index + k * world.shard_count,
                                       .refusals = shelf_refusals(shelf)};
        }
    }
    sim_fail("a lane changes rows that are no job's");
}

/* Once the shelf has changed. */
static void follow(struct change *change)
{
    change->refusals = shelf_refusals(change->shelf) - change->refusals;
    require(change->refusals == 0 || shards_may_fill(), "shard %u refuses a row, and has room",
            change->shard);
    struct table_counts counts = {0};
    shelf_count(change->shelf, 0, &counts);
    sim_cases[CASE_ROW_COLD] += counts.cold_rows > 0;
    inventory_take(&change->found, change->shelf);
    change->sheet = add_sheet(change->epoch, change->lane, change->epoch->sheets[change->lane]);
}

/* Only the shelf knows which new rows it had room for. One that it refuses stays as it was. */
static bool is_refused(struct change *change, uint32_t table, uint32_t key)
{
    const struct row *old = row_at(change->sheet->rows[table][key], table, change->step);
    const struct row *now = row_at(change->found.rows[table][key], table, change->step);
    bool refused = change->refusals > 0 &&
                   (old ? old->candidate && now && now->candidate && now->uses == old->uses : !now);
    sim_cases[CASE_ROW_REFUSED] += refused;
    return refused;
}

static void make_row(struct row *row, const struct sim_table *table, const float *value)
{
    uint32_t width = table->spec->width;
    enum optimizer_kind kind = table->optimizer.kind;
    uint32_t sums = kind == OPTIMIZER_ROWWISE_ADAGRAD ? 1 : kind == OPTIMIZER_SGD ? 0 : width;
    row->candidate = false;
    memcpy(row->floats, value, width * sizeof *value);
    for (uint32_t i = 0; i < sums; i++)
        row->floats[width + i] = (float)table->optimizer.initial_sum;
}

static void step_row(struct change *change, uint32_t number, uint32_t key,
                     const struct row_recipe *recipe, const float *sum)
{
    const struct sim_table *table = &focus->tables[number];
    const struct row *old = row_at(change->sheet->rows[number][key], number, change->step);
    sim_cases[CASE_ROW_AGED] += !old && change->sheet->rows[number][key];
    struct row *row = sim_alloc(sizeof *row);
    *row = old ? *old : (struct row){.candidate = true};
    row->step = (uint32_t)change->step;
    row->uses += row->uses < MOST_USES;
    change->sheet->rows[number][key] = row;
    if (row->candidate && row->uses < table->spec->admit_after)
        return;
    sim_cases[CASE_ROW_ADMITTED] += old && old->candidate;
    if (row->candidate)
        make_row(row, table, table->initial[key]);
    float scratch[4 * 2 * SIM_WIDTH], *floats = row->floats;
    const struct share share = {sum, 1, NO_SHARE}, *first = &share;
    row_kernels_best()->apply(recipe, &(struct row_batch){1, &floats, &first, first, scratch});
    sim_cases[CASE_ROW_UPDATE]++;
}

/* Those go that have had the fewest gradients, then the oldest, then the lowest hashes. */
static void evict(struct change *change, uint32_t number)
{
    const struct sim_table *table = &focus->tables[number];
    const struct row **rows = change->sheet->rows[number];
    for (;;) {
        unsigned __int128 lowest = ~(unsigned __int128)0;
        uint32_t victim = 0, count = 0;
        for (uint32_t key = 0; key < SIM_KEYS; key++) {
            const struct row *row = row_at(rows[key], number, change->step);
            if (!row || row->candidate)
                continue;
            unsigned __int128 rank = (uint64_t)row->uses << 32 | row->step;
            rank = rank << 64 | table->hashes[key];
            victim = rank < lowest ? key : victim;
            lowest = rank < lowest ? rank : lowest;
            count++;
        }
        if (count <= table->spec->max_rows)
            return;
        rows[victim] = NULL;
        sim_cases[CASE_ROW_EVICTED]++;
    }
}

/* The mean by samples over all who count, with the tuning of the longest-serving that has rows. */
static void step_table(struct change *change, uint32_t number, uint32_t own_keys)
{
    const struct sim_table *table = &focus->tables[number];
    const struct version *version = change->sheet->version;
    const struct turn *oldest = NULL;
    float sums[SIM_KEYS][SIM_WIDTH] = {0}, total_weight = 0;
    uint32_t keys = 0;
    for (const struct gradient *part = version->gradients; part; part = part->next) {
        const struct turn *turn = part->turn;
        float weight = version->gradient_count > 1 ? (float)turn->weight : 1;
        total_weight += weight;
        if (!turn->rows || !turn->rows->pushed[number])
            continue;
        oldest = oldest && oldest->worker < turn->worker ? oldest : turn;
        keys |= turn->rows->keys[number];
        for (uint32_t key = 0; key < SIM_KEYS; key++) {
            for (uint32_t i = 0; i < table->spec->width; i++)
                sums[key][i] += weight * turn->rows->sums[number][key][i];
        }
    }
    if (!oldest)
        return;
    struct row_recipe recipe =
        row_recipe_for(table->optimizer.kind, table->spec->width,
                       &oldest->tunings[table->spec->group], ++change->sheet->updates[number]);
    recipe.total_weight = total_weight;
    for (uint32_t key = 0; key < SIM_KEYS; key++) {
        if ((keys & own_keys) >> key & 1 && !is_refused(change, number, key))
            step_row(change, number, key, &recipe, sums[key]);
    }
    if (table->spec->max_rows)
        evict(change, number);
}

void sheet_step(struct sheet *sheet, uint32_t table, uint32_t keys, uint64_t step)
{
    step_table(&(struct change){.sheet = sheet, .step = step}, table, keys);
}

static uint32_t keys_of_lane(const struct change *change, uint32_t table)
{
    uint32_t keys = 0;
    for (uint32_t key = 0; key < SIM_KEYS; key++)
        keys |= (uint32_t)(sheet_lane(change->epoch, focus->tables[table].sections[key]) ==
                           change->lane)
                << key;
    return keys;
}

void __wrap_row_step_close(struct row_step *step, uint64_t number, float total_weight)
{
    if (world.unchecked || world.sets) {
        __real_row_step_close(step, number, total_weight);
        return;
    }
    struct change change = begin_change(step->shelf);
    __real_row_step_close(step, number, total_weight);
    follow(&change);
    require(change.sheet->version != change.sheet->older->version,
            "rows step without their anchor");
    change.step = (uint64_t)change.sheet->version->gradients->turn->token.step;
    for (uint32_t table = 0; table < focus->spec.n_tables; table++)
        step_table(&change, table, keys_of_lane(&change, table));
    check_shelf(&change, "after");
}

const struct row *row_imported(uint32_t table, uint32_t key)
{
    float value[SIM_WIDTH];
    for (uint32_t i = 0; i < SIM_WIDTH; i++)
        value[i] = imported_value(key, i);
    struct row *row = sim_alloc(sizeof *row);
    make_row(row, &focus->tables[table], value);
    return row;
}

static void import(struct change *change, uint32_t number, uint32_t key)
{
    const struct row *old = change->sheet->rows[number][key];
    change->epoch->imported[number] |= 1U << key;
    if ((old && !old->candidate && old->uses > 0) || is_refused(change, number, key))
        return;
    change->sheet->rows[number][key] = row_imported(number, key);
    sim_cases[CASE_ROW_IMPORTED]++;
}

void __wrap_shelf_set(struct shelf *shelf, uint32_t table, const uint64_t *hashes,
                      const float *rows, uint32_t count)
{
    if (world.unchecked || world.sets) {
        __real_shelf_set(shelf, table, hashes, rows, count);
        return;
    }
    struct change change = begin_change(shelf);
    __real_shelf_set(shelf, table, hashes, rows, count);
    follow(&change);
    require(focus->spec.async || change.sheet->version->number == 0, "rows are set after step 0");
    for (uint32_t i = 0; i < count * SIM_KEYS; i++) {
        if (hashes[i / SIM_KEYS] == focus->tables[table].hashes[i % SIM_KEYS])
            import(&change, table, i % SIM_KEYS);
    }
    check_shelf(&change, "after an import in");
}
