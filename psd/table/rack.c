#include "psd/table/rack.h"

#include <string.h>

#include "psd/table/variants.h"

/* Beside rows of this size, an index at its ease would take over a quarter. */
#define TIGHT_BELOW_FLOATS 32

static void take_terms(struct rack *rack, const Pb__Table *table)
{
    rack->seed = table->seed;
    for (const char *letter = table->name; *letter; letter++) {
        uint64_t state = rack->seed;
        rack->seed = random_next(&state) ^ (uint8_t)*letter;
    }
    rack->seed = random_next(&(uint64_t){rack->seed});
    rack->init_scale = (float)table->init_scale;
    rack->admit_after = table->admit_after;
    rack->max_age = table->max_age;
    rack->max_rows = table->max_rows;
    rack->plain = table_is_plain(table);
}

void rack_init(struct rack *rack, const struct shelf_config *config, uint32_t table,
               struct attic *attic)
{
    const Pb__Table *declared = config->spec->tables[table];
    struct optimizer optimizer = spec_optimizer(config->spec, declared->group);
    *rack = (struct rack){
        .slabs = {.floats = row_floats(optimizer.kind, declared->width),
                  .phase = table,
                  .purse = &rack->purse},
        .purse = purse_of(config),
        .kernels = row_kernels_best(),
        .table = table,
        .table_count = (uint32_t)config->spec->n_tables,
        .kind = optimizer.kind,
        .width = declared->width,
        .bucket_bits = table_bucket_bits(declared),
        .initial_sum = optimizer.kind == OPTIMIZER_ADAM ? 0 : (float)optimizer.initial_sum,
        .unswept = ALL_PLACES,
        .attic = config->cold ? attic : NULL,
        .lists_cold = declared->max_rows > 0,
        .unspilled = ALL_PLACES,
        .unswept_cold = ALL_PLACES,
        .unmoved = ALL_PLACES,
    };
    index_init(&rack->index, &rack->purse, rack->slabs.floats < TIGHT_BELOW_FLOATS);
    take_terms(rack, declared);
}

static void drop_buckets(struct rack *rack)
{
    purse_free(&rack->purse, rack->buckets, sizeof *rack->buckets << rack->bucket_bits);
    rack->buckets = NULL;
}

void rack_free(struct rack *rack)
{
    index_free(&rack->index);
    slabs_free(&rack->slabs);
    drop_buckets(rack);
}

void rack_retune(struct rack *rack, const Pb__Table *table, uint64_t step)
{
    if (table->max_age != rack->max_age)
        rack->floor = rack_oldest(rack, step);
    take_terms(rack, table);
    if (!rack->max_rows)
        drop_buckets(rack);
    rack->crowded = true;
    rack_forget_lookups(rack);
}

static enum verdict count_in_bucket(void *rack, uint64_t place, struct entry *entry)
{
    struct bucket *bucket = rack_bucket(rack, place);
    ++*(entry_is_candidate(entry) ? &bucket->candidates : &bucket->rows);
    return ENTRY_KEEP;
}

bool rack_count_buckets(struct rack *rack)
{
    if (rack->buckets || !rack->max_rows)
        return true;
    rack->buckets =
        purse_alloc(&rack->purse, sizeof *rack->buckets << rack->bucket_bits, CLAIM_ANYWAY);
    if (rack->buckets)
        index_walk(&rack->index, &ALL_PLACES, UINT64_MAX, count_in_bucket, rack);
    return rack->buckets != NULL;
}

void rack_forget_lookups(struct rack *rack)
{
    rack->steps_tell = rack->last_lookup + 1;
}

void rack_draw(const struct rack *rack, uint64_t hash, float *value)
{
    uint64_t state = rack->seed ^ hash;
    rack->kernels->draw(value, rack->width, random_next(&state), rack->init_scale);
}

void rack_reset_state(const struct rack *rack, float *row)
{
    const uint32_t width = rack->width, floats = rack->slabs.floats;
    const uint32_t sums_end = (uint32_t)min_u64(2ULL * width, floats);
    const float initial_sum = rack->initial_sum;
    for (uint32_t i = width; i < sums_end; i++)
        row[i] = initial_sum;
    if (floats > sums_end)
        memset(row + sums_end, 0, (floats - sums_end) * sizeof *row);
}

struct row_record rack_record(const struct rack *rack, uint64_t place, const struct entry *entry)
{
    return (struct row_record){
        .hash = hash_of_place(place, rack->bucket_bits),
        .step = entry->step,
        .uses = entry_is_candidate(entry) ? entry->row - ROW_CANDIDATE : entry_uses(entry),
    };
}

/* NULL for a candidate. A cold row's last until the attic is next used. */
static const float *floats_of(struct rack *rack, uint64_t place, const struct entry *entry)
{
    if (entry->row != ROW_COLD)
        return entry_is_candidate(entry) ? NULL : slabs_row(&rack->slabs, entry->row);
    struct cold_records batch = rack_batch(rack);
    batch.count = 1;
    memcpy(batch.records, &place, sizeof place);
    rack->attic->store->get(rack->attic->file, &batch);
    return attic_floats(batch.records);
}

void rack_warn_cuts(struct rack *rack, uint64_t place, const struct entry *entry, uint32_t step)
{
    for (struct copies *cut = rack->cuts; cut; cut = cut->next) {
        if (!copies_await(cut, place))
            continue;
        if (entry)
            copies_offer(cut, place, rack_record(rack, place, entry),
                         floats_of(rack, place, entry));
        copies_note_change(cut, place, step);
    }
}

/* `change` is 1 or -1. */
static void count(struct rack *rack, uint64_t place, bool candidate, int change)
{
    *(candidate ? &rack->counts.candidates : &rack->counts.rows) += (uint64_t)change;
    if (rack->buckets) {
        struct bucket *bucket = rack_bucket(rack, place);
        *(candidate ? &bucket->candidates : &bucket->rows) += (uint32_t)change;
        rack->crowded |= change > 0;
    }
}

struct entry *rack_put(struct rack *rack, uint64_t place, struct entry *entry, uint32_t step,
                       uint32_t uses, bool candidate)
{
    const bool had_row = entry && !entry_is_candidate(entry);
    uint32_t row = ROW_CANDIDATE + (uint32_t)min_u64(uses, MAX_ADMIT_AFTER);
    const enum claim claim = rack->attic ? CLAIM_ANYWAY : CLAIM_IF_ROOM;
    if ((rack->refuses && !(entry && (had_row || candidate))) || !rack_count_buckets(rack))
        return NULL;
    if (!candidate && had_row)
        row = entry->row;
    else if (!candidate && !slabs_take(&rack->slabs, &row, claim))
        return NULL;

    if (rack->cuts)
        rack_warn_cuts(rack, place, entry, step);
    if (entry) {
        count(rack, place, !had_row, -1);
        if (had_row && candidate)
            slabs_give(&rack->slabs, entry->row);
        entry->step = step;
        entry->row = row;
    } else if (!(entry = index_add(&rack->index, place, step, row, claim))) {
        if (!candidate)
            slabs_give(&rack->slabs, row);
        return NULL;
    }
    entry_set_uses(entry, uses);
    count(rack, place, candidate, 1);
    return entry;
}

void rack_release(struct rack *rack, uint64_t place, const struct entry *entry)
{
    if (rack->cuts)
        rack_warn_cuts(rack, place, entry, UINT32_MAX);
    count(rack, place, entry_is_candidate(entry), -1);
    rack->counts.cold_rows -= entry->row == ROW_COLD;
    if (entry->row < ROW_COLD)
        slabs_give(&rack->slabs, entry->row);
}
