#include "psd/table/shelf.h"

#include <inttypes.h>
#include <pthread.h>

#include "proto/bounds.h"
#include "psd/table/balance.h"
#include "psd/table/eviction.h"
#include "psd/table/reading.h"
#include "psd/table/spill.h"
#include "psd/table/steps.h"

#define TIDY_ENTRIES (1U << 17)
#define TIDY_RECORDS (1U << 14) /* of the attic */
#define TURN_BYTES (1 * MIB)    /* of a cut's records under one hold of the lock */

struct shelf {
    pthread_mutex_t lock;
    uint32_t holders; /* its owner, and its cuts */
    uint32_t now;     /* the highest step of an update, a cut or a loaded record */
    struct purse purse;
    struct attic attic;
    struct merge merge;
    float *scratch;
    size_t scratch_bytes;
    atomic_bool has_refused;
    uint32_t rack_count;
    struct rack racks[];
};

struct cut {
    struct shelf *shelf;
    struct purse purse;
    uint32_t reading; /* the first table of which not all has been given */
    struct cut_table {
        struct copies copies;
        uint64_t updates;
    } tables[];
};

static size_t shelf_bytes(size_t rack_count)
{
    return sizeof(struct shelf) + rack_count * sizeof(struct rack);
}

static size_t cut_bytes(const struct shelf *shelf)
{
    return sizeof(struct cut) + shelf->rack_count * sizeof(struct cut_table);
}

static struct rack *lock_rack(struct shelf *shelf, uint32_t table)
{
    pthread_mutex_lock(&shelf->lock);
    return &shelf->racks[table];
}

static void hear_step(struct shelf *shelf, uint64_t step)
{
    shelf->now = (uint32_t)max_u64(shelf->now, min_u64(step, UINT32_MAX - 1));
}

struct shelf *shelf_create(const struct shelf_config *config)
{
    struct purse purse = purse_of(config);
    struct shelf *shelf = purse_alloc(&purse, shelf_bytes(config->spec->n_tables), CLAIM_ANYWAY);
    if (!shelf)
        return NULL;
    pthread_mutex_init(&shelf->lock, NULL);
    shelf->holders = 1;
    shelf->purse = purse;
    config->memory->shelf_count++;
    shelf->rack_count = (uint32_t)config->spec->n_tables;
    uint32_t widest = 0;
    for (uint32_t i = 0; i < shelf->rack_count; i++) {
        rack_init(&shelf->racks[i], config, i, &shelf->attic);
        widest = (uint32_t)max_u64(widest, shelf->racks[i].width);
    }
    shelf->scratch_bytes = row_scratch_floats(widest) * sizeof(float);
    shelf->scratch = purse_alloc(&shelf->purse, shelf->scratch_bytes, CLAIM_ANYWAY);
    if (shelf->scratch && attic_init(&shelf->attic, config->cold, &shelf->purse))
        return shelf;
    shelf_destroy(shelf);
    return NULL;
}

void shelf_destroy(struct shelf *shelf)
{
    if (!shelf)
        return;
    pthread_mutex_lock(&shelf->lock);
    bool last = --shelf->holders == 0;
    pthread_mutex_unlock(&shelf->lock);
    if (!last)
        return;
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        rack_free(&shelf->racks[i]);
    attic_close(&shelf->attic);
    shelf->purse.memory->shelf_count--;
    merge_free(&shelf->merge, &shelf->purse);
    purse_free(&shelf->purse, shelf->scratch, shelf->scratch_bytes);
    pthread_mutex_destroy(&shelf->lock);
    struct purse purse = shelf->purse;
    purse_free(&purse, shelf, shelf_bytes(shelf->rack_count));
}

void shelf_serve(struct shelf *shelf)
{
    pthread_mutex_lock(&shelf->lock);
    purse_serve(&shelf->purse);
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        purse_serve(&shelf->racks[i].purse);
    pthread_mutex_unlock(&shelf->lock);
}

void shelf_retune(struct shelf *shelf, const Pb__Job *spec)
{
    pthread_mutex_lock(&shelf->lock);
    for (uint32_t i = 0; i < shelf->rack_count; i++) {
        if (spec->tables[i]->max_rows)
            spill_list_all(&shelf->racks[i]);
        rack_retune(&shelf->racks[i], spec->tables[i], shelf->now);
    }
    pthread_mutex_unlock(&shelf->lock);
}

static void end_step(struct shelf *shelf, const struct rack *rack)
{
    if (rack->counts.refused > 0)
        shelf->has_refused = true;
    pthread_mutex_unlock(&shelf->lock);
}

uint32_t shelf_read(struct shelf *shelf, const struct row_lookup *lookup)
{
    struct rack *rack = lock_rack(shelf, lookup->table);
    uint64_t created = rack->counts.created;
    uint32_t written = steps_read(rack, lookup, shelf->now);
    if (lookup->created)
        *lookup->created = rack->counts.created > created;
    end_step(shelf, rack);
    return written;
}

static void update_at(struct shelf *shelf, struct rack *rack, const struct row_update *update,
                      uint32_t now)
{
    if (!merge_terms(&shelf->merge, &shelf->purse, update, rack->width)) {
        for (uint32_t i = 0; i < update->term_count; i++)
            rack->counts.refused += update->terms[i].count;
    }
    steps_update(rack, update, &shelf->merge, shelf->scratch, now);
}

struct shelf_time shelf_update(struct shelf *shelf, const struct row_update *update)
{
    struct rack *rack = lock_rack(shelf, update->table);
    hear_step(shelf, update->step);
    update_at(shelf, rack, update, shelf->now);
    struct shelf_time time = {shelf->now, rack->updates};
    end_step(shelf, rack);
    return time;
}

void shelf_replay(struct shelf *shelf, const struct row_update *update, uint64_t updates)
{
    struct rack *rack = lock_rack(shelf, update->table);
    uint64_t most = max_u64(rack->updates, updates); /* it may follow several shelves */
    hear_step(shelf, update->step);
    rack->updates = updates - 1;
    update_at(shelf, rack, update, (uint32_t)update->step);
    rack->updates = most;
    end_step(shelf, rack);
}

void shelf_set(struct shelf *shelf, uint32_t table, const uint64_t *hashes, const float *rows,
               uint32_t count)
{
    struct rack *rack = lock_rack(shelf, table);
    steps_set(rack, hashes, rows, count, shelf->now);
    end_step(shelf, rack);
}

void shelf_tidy(struct shelf *shelf)
{
    pthread_mutex_lock(&shelf->lock);
    uint32_t ageing = 0;
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        ageing += rack_oldest(&shelf->racks[i], shelf->now) > 0;
    for (uint32_t i = 0; i < shelf->rack_count; i++) {
        struct rack *rack = &shelf->racks[i];
        if (ageing > 0 && rack_oldest(rack, shelf->now) > 0)
            evict_old(rack, shelf->now, (rack->spilled ? TIDY_RECORDS : TIDY_ENTRIES) / ageing);
    }
    if (shelf->attic.store && shelf->rack_count > 0)
        balance_tidy(shelf->racks);
    pthread_mutex_unlock(&shelf->lock);
}

void shelf_count(struct shelf *shelf, uint32_t table, struct table_counts *counts)
{
    const struct rack *rack = lock_rack(shelf, table);
    const struct table_counts *own = &rack->counts;
    counts->rows += own->rows;
    counts->cold_rows += own->cold_rows;
    counts->candidates += own->candidates;
    counts->memory_bytes += rack->purse.bytes;
    counts->looked_up += own->looked_up;
    counts->updated += own->updated;
    counts->created += own->created;
    counts->evicted += own->evicted;
    counts->refused += own->refused;
    counts->overflowed += own->overflowed;
    pthread_mutex_unlock(&shelf->lock);
}

uint64_t shelf_memory_bytes(struct shelf *shelf)
{
    pthread_mutex_lock(&shelf->lock);
    uint64_t bytes = shelf->purse.bytes;
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        bytes += shelf->racks[i].purse.bytes;
    pthread_mutex_unlock(&shelf->lock);
    return bytes;
}

bool shelf_has_refused(const struct shelf *shelf)
{
    return shelf->has_refused;
}

bool shelf_is_crowded(struct shelf *shelf, unsigned eighths)
{
    pthread_mutex_lock(&shelf->lock);
    bool crowded = (!shelf->attic.store || shelf->attic.full) &&
                   purse_would_pass(&shelf->purse, 0, 4 * eighths);
    pthread_mutex_unlock(&shelf->lock);
    return crowded;
}

uint64_t shelf_refusals(struct shelf *shelf)
{
    pthread_mutex_lock(&shelf->lock);
    uint64_t refused = 0;
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        refused += shelf->racks[i].counts.refused;
    pthread_mutex_unlock(&shelf->lock);
    return refused;
}

uint32_t table_record_floats(const Pb__Job *spec, uint32_t table)
{
    const Pb__Table *declared = spec->tables[table];
    return row_floats(spec_optimizer(spec, declared->group).kind, declared->width);
}

struct cut *shelf_cut(struct shelf *shelf, struct cut_options options)
{
    struct purse purse = {.memory = shelf->purse.memory, .use = PURSE_CUT};
    struct cut *cut = purse_alloc(&purse, cut_bytes(shelf), CLAIM_ANYWAY);
    if (!cut)
        return NULL;
    cut->shelf = shelf;
    cut->purse = purse;
    pthread_mutex_lock(&shelf->lock);
    shelf->holders++;
    hear_step(shelf, options.step); /* so that all later changes are in an increment on this cut */
    for (uint32_t i = 0; i < shelf->rack_count; i++) {
        cut->tables[i].updates = shelf->racks[i].updates;
        reading_begin(&shelf->racks[i], &cut->tables[i].copies, &cut->purse, options, shelf->now);
    }
    pthread_mutex_unlock(&shelf->lock);
    return cut;
}

static int next_block(struct cut *cut, struct row_block *block, size_t room_bytes,
                      struct error *error)
{
    struct shelf *shelf = cut->shelf;
    if (cut->reading == shelf->rack_count)
        return 0;
    /* Copies first, since they take memory. */
    uint32_t table = cut->reading;
    for (uint32_t i = cut->reading; i < shelf->rack_count; i++) {
        const struct copies *copies = &cut->tables[i].copies;
        if (copies->failed)
            return error_set(error, "there was no memory to copy the rows that changed while they "
                                    "were being stored; raise --max-memory, or use a faster disk");
        if (copies->rows_waiting > cut->tables[table].copies.rows_waiting)
            table = i;
    }
    struct copies *copies = &cut->tables[table].copies;
    if (copies->rows_waiting * copies->floats * sizeof(float) < room_bytes / 2) {
        table = cut->reading;
        copies = &cut->tables[table].copies;
        if (!copies->candidates)
            reading_advance(&shelf->racks[table], copies, room_bytes);
    }
    block->table = table;
    block->updates = cut->tables[table].updates;
    copies_take(copies, block, room_bytes);
    if (table == cut->reading && copies->unread.done && !copies->rows && !copies->candidates &&
        !copies->failed)
        cut->reading++;
    return 1;
}

int cut_next(struct cut *cut, struct row_block *block, size_t room_bytes, struct error *error)
{
    pthread_mutex_lock(&cut->shelf->lock);
    int result = next_block(cut, block, min_u64(room_bytes, TURN_BYTES), error);
    pthread_mutex_unlock(&cut->shelf->lock);
    return result;
}

void cut_close(struct cut *cut)
{
    if (!cut)
        return;
    struct shelf *shelf = cut->shelf;
    pthread_mutex_lock(&shelf->lock);
    for (uint32_t i = 0; i < shelf->rack_count; i++)
        reading_end(&shelf->racks[i], &cut->tables[i].copies);
    pthread_mutex_unlock(&shelf->lock);
    struct purse purse = cut->purse;
    purse_free(&purse, cut, cut_bytes(shelf));
    shelf_destroy(shelf);
}

int shelf_load(struct shelf *shelf, const struct row_block *block, struct error *error)
{
    if (block->table >= shelf->rack_count ||
        (block->floats && block->floats != shelf->racks[block->table].slabs.floats))
        return error_set(error, "the rows are not those of this job's table %" PRIu32,
                         block->table);
    bool fits = steps_load(lock_rack(shelf, block->table), block, &shelf->now);
    pthread_mutex_unlock(&shelf->lock);
    return fits ? 0
                : error_set(error, "the rows of the tables do not fit; raise --max-memory, add "
                                   "shards, or give psd a --table-dir with room");
}
