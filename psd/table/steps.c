#include "psd/table/steps.h"

#include <string.h>

#include "psd/table/balance.h"
#include "psd/table/eviction.h"
#include "psd/table/spill.h"

enum {
    BATCH = 64,
    SWEPT_A_NEW_ENTRY = 8, /* which keeps those that are too old to about this fraction */
};

/* Goes through hashes that lie `stride_bytes` apart, and reads each only once. While one batch is
 * found, the cache lines of the next one's entries are on their way. */
struct probe {
    struct rack *rack;
    const char *hashes;
    size_t stride_bytes;
    uint32_t left;              /* that have not been read */
    uint32_t count, next_count; /* in this batch, and in the next */
    uint64_t places[BATCH], next_places[BATCH];
};

static inline void prefetch_entry(struct rack *rack, uint64_t place)
{
    const struct entry *home = index_home(&rack->index, place);
    __builtin_prefetch(home);
    __builtin_prefetch(home + PROBE_WIDTH - 1);
}

static void read_ahead(struct probe *probe)
{
    const uint32_t count = probe->next_count = (uint32_t)min_u64(probe->left, BATCH);
    const unsigned bits = probe->rack->bucket_bits;
    const char *hashes = probe->hashes;
    for (uint32_t i = 0; i < count; i++, hashes += probe->stride_bytes) {
        uint64_t hash;
        memcpy(&hash, hashes, sizeof hash);
        probe->next_places[i] = place_of_hash(hash, bits);
    }
    probe->hashes = hashes;
    probe->left -= count;
}

static void probe_begin(struct probe *probe, struct rack *rack, const void *hashes,
                        size_t stride_bytes, uint32_t count)
{
    probe->rack = rack;
    probe->hashes = hashes;
    probe->stride_bytes = stride_bytes;
    probe->left = count;
    read_ahead(probe);
    for (uint32_t i = 0; i < probe->next_count; i++)
        prefetch_entry(rack, probe->next_places[i]);
}

/* Takes the next batch, and brings back its cold entries. */
static bool probe_next(struct probe *probe)
{
    struct rack *rack = probe->rack;
    probe->count = probe->next_count;
    if (probe->count == 0)
        return false;
    memcpy(probe->places, probe->next_places, sizeof probe->places);
    read_ahead(probe);
    if (rack->attic)
        balance_make_room(rack, probe->count);
    if (rack->spilled)
        spill_recall(rack, probe->places, probe->count);
    return true;
}

static inline struct entry *probe_find(struct probe *probe, uint32_t i)
{
    if (i < probe->next_count)
        prefetch_entry(probe->rack, probe->next_places[i]);
    return index_find(&probe->rack->index, probe->places[i]);
}

static inline float *fetch_row(const struct rack *rack, const struct entry *entry, uint32_t floats)
{
    float *row = slabs_row(&rack->slabs, entry->row);
    __builtin_prefetch(row);
    __builtin_prefetch(row + min_u64(floats - 1, 16));
    return row;
}

/* With its initial values. NULL if it is refused. */
static float *create_row(struct rack *rack, uint64_t place, struct entry *entry, uint32_t step,
                         uint32_t uses)
{
    bool replaces = entry && !entry_is_candidate(entry);
    entry = rack_put(rack, place, entry, step, uses, false);
    if (!entry) {
        rack->counts.refused++;
        return NULL;
    }
    rack->counts.created++;
    rack->counts.evicted += replaces;
    float *row = slabs_row(&rack->slabs, entry->row);
    rack_draw(rack, hash_of_place(place, rack->bucket_bits), row);
    rack_reset_state(rack, row);
    return row;
}

uint32_t steps_read(struct rack *rack, const struct row_lookup *lookup, uint32_t now)
{
    const uint32_t width = rack->width, oldest = rack_oldest(rack, max_u64(lookup->step, now));
    const bool creates = lookup->creates && rack->plain, loses = rack->max_age || rack->max_rows;
    const bool sifts = lookup->changed && lookup->since >= rack->steps_tell;
    struct probe probe;
    probe_begin(&probe, rack, lookup->hashes, sizeof(uint64_t), lookup->count);
    uint32_t written = 0;
    for (uint32_t at = 0; probe_next(&probe);) {
        const float *from[BATCH];
        float *to[BATCH];
        uint32_t found = 0;
        for (uint32_t i = 0; i < probe.count; i++, at++) {
            const uint64_t place = probe.places[i];
            struct entry *entry = probe_find(&probe, i);
            bool stored = entry && !entry_is_candidate(entry) && entry->step >= oldest;
            const float *made = !stored && creates ? create_row(rack, place, entry, now, 0) : NULL;
            if (sifts && !(stored ? entry->step >= lookup->since && entry_uses(entry) : loses))
                continue;
            if (lookup->changed)
                lookup->changed[at / 8] |= (uint8_t)(1U << at % 8);
            float *out = lookup->rows + (size_t)written++ * width;
            if (stored || made) {
                from[found] = stored ? fetch_row(rack, entry, width) : made;
                to[found++] = out;
            } else if (rack->admit_after > 1) {
                memset(out, 0, width * sizeof *out);
            } else {
                rack_draw(rack, hash_of_place(place, rack->bucket_bits), out);
            }
        }
        rack->kernels->copy(to, from, found, width);
    }
    rack->last_lookup = max_u64(rack->last_lookup, lookup->step);
    rack->counts.looked_up += lookup->count;
    return written;
}

/* Counts a gradient for a place without a row. Returns its new row, or NULL if it gets none yet. */
static float *admit(struct rack *rack, uint64_t place, struct entry *entry, uint32_t oldest,
                    uint32_t now)
{
    uint32_t uses = 1 + (entry && entry->step >= oldest ? entry->row - ROW_CANDIDATE : 0);
    if (uses >= rack->admit_after)
        return create_row(rack, place, entry, now, uses);
    rack->counts.evicted += entry && !entry_is_candidate(entry);
    rack->counts.refused += !rack_put(rack, place, entry, now, uses, true);
    return NULL;
}

static struct row_recipe recipe_of(const struct rack *rack, const struct row_update *update)
{
    struct row_recipe recipe =
        row_recipe_for(rack->kind, rack->width, update->tuning, rack->updates);
    for (uint32_t i = 0; i < update->term_count; i++) {
        if (update->terms[i].weight != update->total_weight)
            recipe.total_weight = update->total_weight;
    }
    return recipe;
}

void steps_update(struct rack *rack, const struct row_update *update, const struct merge *merge,
                  float *scratch, uint32_t now)
{
    rack->updates++;
    if (now < rack->last_lookup)
        rack_forget_lookups(rack);
    const struct row_recipe recipe = recipe_of(rack, update);
    const uint32_t oldest = rack_oldest(rack, now), floats = rack->slabs.floats;
    struct probe probe;
    probe_begin(&probe, rack, merge->hashes, sizeof(uint64_t), merge->count);
    for (const struct share *share = merge->shares; probe_next(&probe);) {
        float *rows[BATCH];
        const struct share *firsts[BATCH];
        uint32_t count = 0, missing = 0;
        for (uint32_t i = 0; i < probe.count; i++, share++) {
            const uint64_t place = probe.places[i];
            struct entry *entry = probe_find(&probe, i);
            if (entry && !entry_is_candidate(entry) && entry->step >= oldest) {
                if (rack->cuts)
                    rack_warn_cuts(rack, place, entry, now);
                entry->step = now;
                entry->key += entry_uses(entry) < MAX_USES;
                rows[count] = fetch_row(rack, entry, floats);
            } else {
                rows[count] = admit(rack, place, entry, oldest, now);
                missing++;
            }
            firsts[count] = share;
            count += rows[count] != NULL;
        }
        struct row_batch batch = {count, rows, firsts, merge->shares, scratch};
        uint32_t overflowed = rack->kernels->apply(&recipe, &batch);
        rack->counts.overflowed += overflowed;
        rack->counts.updated += count - overflowed;
        if (missing > 0)
            evict_old(rack, now, (uint64_t)SWEPT_A_NEW_ENTRY * missing);
    }
    evict_surplus(rack, now, update->sections);
}

void steps_set(struct rack *rack, const uint64_t *hashes, const float *rows, uint32_t count,
               uint32_t now)
{
    rack_forget_lookups(rack);
    const uint32_t oldest = rack_oldest(rack, now);
    struct probe probe;
    probe_begin(&probe, rack, hashes, sizeof(uint64_t), count);
    while (probe_next(&probe)) {
        for (uint32_t i = 0; i < probe.count; i++, rows += rack->width) {
            struct entry *entry = probe_find(&probe, i);
            bool had_row = entry && !entry_is_candidate(entry);
            if (had_row && entry->step >= oldest && entry_uses(entry) > 0)
                continue;
            entry = rack_put(rack, probe.places[i], entry, now, 0, false);
            rack->counts.refused += !entry;
            if (!entry)
                continue;
            rack->counts.created += !had_row;
            float *row = slabs_row(&rack->slabs, entry->row);
            memcpy(row, rows, rack->width * sizeof *row);
            rack_reset_state(rack, row);
        }
    }
}

/* A table with max_rows is cut whole, so a later cut's records replace all of a bucket's. Returns
 * whether this cut's count. */
static bool is_of_latest_cut(struct rack *rack, uint64_t place, uint64_t updates)
{
    struct bucket *bucket = rack_bucket(rack, place);
    if (updates > bucket->loaded) {
        evict_bucket(rack, place);
        bucket->loaded = updates;
    }
    return updates == bucket->loaded;
}

bool steps_load(struct rack *rack, const struct row_block *block, uint32_t *now)
{
    rack_forget_lookups(rack);
    rack->updates = max_u64(rack->updates, block->updates);
    if (block->count > 0 && !rack_count_buckets(rack))
        return false;
    const size_t bytes = sizeof(struct row_record) + block->floats * sizeof(float);
    struct probe probe;
    probe_begin(&probe, rack, block->records, bytes, block->count);
    for (const char *from = block->records; probe_next(&probe);) {
        for (uint32_t i = 0; i < probe.count; i++, from += bytes) {
            const uint64_t place = probe.places[i];
            if (rack->max_rows && !is_of_latest_cut(rack, place, block->updates))
                continue;
            struct row_record record;
            memcpy(&record, from, sizeof record);
            const struct entry *entry = rack_put(rack, place, probe_find(&probe, i), record.step,
                                                 record.uses, block->floats == 0);
            if (!entry)
                return false;
            if (block->floats)
                memcpy(slabs_row(&rack->slabs, entry->row), from + sizeof record,
                       bytes - sizeof record);
            *now = (uint32_t)max_u64(*now, record.step);
        }
    }
    return true;
}
