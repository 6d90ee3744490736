/* What a table holds after some updates, in plain arrays: the rules of docs/tables-storage.md with
 * no index, no laziness and no shelves. Keys are numbered from 0. */
#pragma once

#include "psd/table/variants.h"
#include "tests/unit/tables.h"
#include "tests/unit/testing.h"

#define MODEL_WIDTH 20

struct model_row {
    enum {
        ABSENT,
        CANDIDATE,
        STORED
    } state;
    uint32_t step, uses;
    uint64_t hash;
    float floats[3 * MODEL_WIDTH];
};

struct model {
    const Pb__Table *table;
    struct optimizer optimizer;
    uint32_t key_count, floats;
    uint64_t updates;
    struct model_row *rows;
    float *initial; /* each key's value */
};

/* The first two have the lowest hash and the highest. */
static inline uint64_t model_hash(uint32_t key)
{
    return key == 1 ? UINT64_MAX : key_hash(key);
}

static inline uint32_t model_key(uint64_t hash)
{
    return hash == UINT64_MAX ? 1 : (uint32_t)key_of_hash(hash);
}

static inline void model_init(struct model *m, const struct tables *tables, uint32_t table,
                              uint32_t key_count)
{
    *m = (struct model){
        .table = &tables->each[table],
        .optimizer = spec_optimizer(&tables->spec, table),
        .key_count = key_count,
        .floats = table_record_floats(&tables->spec, table),
        .rows = calloc(key_count, sizeof *m->rows),
        .initial = calloc(key_count, tables->each[table].width * sizeof(float)),
    };
    assert_true(m->rows && m->initial);
    /* They come from a shelf of another job, which has only a plain table of that name. */
    struct tables plain = {0};
    tables_add(&plain, OPTIMIZER_SGD, m->table->width)->name = m->table->name;
    struct shelf *shelf =
        shelf_create(&(struct shelf_config){&plain.spec, .memory = &(struct row_memory){0}});
    for (uint32_t key = 0; key < key_count; key++) {
        m->rows[key].hash = model_hash(key);
        shelf_read(shelf, &(struct row_lookup){.hashes = &m->rows[key].hash,
                                               .count = 1,
                                               .rows = m->initial + (size_t)key * m->table->width});
    }
    shelf_destroy(shelf);
}

static inline void model_free(struct model *m)
{
    free(m->rows);
    free(m->initial);
}

static inline void model_age(struct model *m, uint64_t step)
{
    for (uint32_t key = 0; m->table->max_age && key < m->key_count; key++) {
        if (step - m->rows[key].step > m->table->max_age)
            m->rows[key].state = ABSENT;
    }
}

static inline const float *model_value(const struct model *m, uint32_t key)
{
    static const float zeros[MODEL_WIDTH];
    if (m->rows[key].state == STORED)
        return m->rows[key].floats;
    return m->table->admit_after > 1 ? zeros : m->initial + (size_t)key * m->table->width;
}

static inline void model_store(struct model *m, uint32_t key, const float *value, uint64_t step)
{
    struct model_row *row = &m->rows[key];
    const uint32_t width = m->table->width;
    *row = (struct model_row){STORED, (uint32_t)step, .hash = row->hash};
    for (uint32_t i = 0; i < m->floats; i++)
        row->floats[i] = i < width ? value[i] : i < 2 * width ? (float)m->optimizer.initial_sum : 0;
}

static inline void model_step_row(struct model *m, uint32_t key, const float *gradient,
                                  const union tuning *tuning, uint64_t step)
{
    struct model_row *row = &m->rows[key];
    const uint32_t uses = 1 + (row->state == ABSENT ? 0 : row->uses);
    if (row->state != STORED && uses >= m->table->admit_after)
        model_store(m, key, m->initial + (size_t)key * m->table->width, step);
    row->state = row->state == STORED ? STORED : CANDIDATE;
    row->step = (uint32_t)step;
    row->uses = row->state == STORED && uses > 127 ? 127 : uses;
    if (row->state == STORED) {
        const struct row_recipe recipe =
            row_recipe_for(m->optimizer.kind, m->table->width, tuning, m->updates);
        const struct share share = {gradient, 1, NO_SHARE}, *first = &share;
        float *floats = row->floats, scratch[8 * MODEL_WIDTH];
        row_kernels_named("portable")
            ->apply(&recipe, &(struct row_batch){1, &floats, &first, NULL, scratch});
    }
}

static inline int model_compare(const void *first, const void *second, void *bits)
{
    const struct model_row *a = *(struct model_row *const *)first,
                           *b = *(struct model_row *const *)second;
    const uint64_t x[] = {hash_bucket(a->hash, *(unsigned *)bits), a->state == STORED ? a->uses : 0,
                          a->step, a->hash};
    const uint64_t y[] = {hash_bucket(b->hash, *(unsigned *)bits), b->state == STORED ? b->uses : 0,
                          b->step, b->hash};
    size_t at = 0;
    while (at < 3 && x[at] == y[at])
        at++;
    return x[at] < y[at] ? -1 : x[at] > y[at];
}

static inline void model_evict(struct model *m, bool candidates)
{
    unsigned bits = table_bucket_bits(m->table);
    const uint64_t limit = m->table->max_rows;
    if (limit == 0)
        return;
    struct model_row **order = calloc(m->key_count, sizeof(struct model_row *));
    assert_non_null(order);
    size_t count = 0;
    for (uint32_t key = 0; key < m->key_count; key++) {
        if (m->rows[key].state == (candidates ? CANDIDATE : STORED))
            order[count++] = &m->rows[key];
    }
    qsort_r(order, count, sizeof(struct model_row *), model_compare, &bits);
    for (size_t first = 0, end = 0; first < count; first = end) {
        const uint32_t bucket = hash_bucket(order[first]->hash, bits);
        while (end < count && hash_bucket(order[end]->hash, bits) == bucket)
            end++;
        const uint64_t share = candidates ? max_u64(4 * (limit >> bits), 1024)
                                          : (limit >> bits) + (bucket < limit % (1U << bits));
        const uint64_t kept = end - first <= share ? share : share - share / (candidates ? 8 : 32);
        for (size_t at = first; at + kept < end; at++)
            order[at]->state = ABSENT;
    }
    free(order);
}
