/* Sets of shelves against a plain model, under random steps, lookups, imports, cuts and loads. */
#include "proto/bounds.h"
#include "psd/cold_store.h"
#include "tests/unit/cold_in_memory.h"
#include "tests/unit/table_model.h"

enum {
    MOST_SHELVES = 3,
    TERMS = 3,
    TABLES = 6,
    LONGEST_CHAIN = 4
};

struct saved_block {
    struct row_block block;
    struct saved_block *next;
};

/* Cuts of all shelves at one step, with what the model then had. */
struct reading {
    struct cut *cuts[MOST_SHELVES];
    struct cut_options options;
    struct model_row *rows[TABLES]; /* one that has been given is absent */
    uint64_t updates[TABLES];
    bool open, has_block[MOST_SHELVES][TABLES];
};

struct world {
    uint64_t random, step;
    uint32_t key_count, batch;
    struct tables tables;
    struct model models[TABLES];
    struct row_memory memory;
    struct cold_store *cold;
    uint32_t shelf_count;
    struct shelf *shelves[MOST_SHELVES];
    struct reading checkpoint, export;
    struct saved_block *chain, **chain_end; /* a full checkpoint and its increments */
    uint64_t chain_step, most_cold;
    uint32_t chain_length;
};

/* Keys of one table with a row of floats each, and those of them that one shelf has. */
struct keys {
    uint32_t count;
    uint64_t *hashes;
    float *rows;
};

static uint32_t below(struct world *w, uint64_t bound)
{
    return (uint32_t)(random_next(&w->random) % bound);
}

static uint32_t shelf_of(const struct world *w, uint32_t table, uint64_t hash)
{
    return hash_section(hash, table_bucket_bits(&w->tables.each[table])) % w->shelf_count;
}

static struct keys keys_for(uint32_t room)
{
    struct keys keys = {0, calloc(room + 1, sizeof(uint64_t)),
                        calloc(room + 1, sizeof(float[MODEL_WIDTH]))};
    assert_true(keys.hashes && keys.rows);
    return keys;
}

static void keys_free(struct keys keys)
{
    free(keys.hashes);
    free(keys.rows);
}

/* Distinct, and mostly low. */
static struct keys draw_keys(struct world *w, uint32_t table)
{
    const uint32_t draws = below(w, w->batch), width = w->tables.each[table].width;
    struct keys keys = keys_for(draws);
    bool *seen = calloc(w->key_count, sizeof *seen);
    assert_non_null(seen);
    for (uint32_t i = 0; i < draws; i++) {
        uint32_t key = below(w, 1 + (w->key_count - 1) / (below(w, 4) ? 1 : 256));
        if (!seen[key])
            keys.hashes[keys.count++] = model_hash(key);
        seen[key] = true;
    }
    for (size_t i = 0; i < (size_t)keys.count * width; i++)
        keys.rows[i] = (float)below(w, 2001) / 1000 - 1;
    free(seen);
    return keys;
}

static struct keys part_of(const struct world *w, uint32_t table, struct keys all, uint32_t shelf)
{
    const size_t width = w->tables.each[table].width;
    struct keys part = keys_for(all.count);
    for (uint32_t i = 0; i < all.count; i++) {
        if (shelf_of(w, table, all.hashes[i]) != shelf)
            continue;
        memcpy(part.rows + part.count * width, all.rows + i * width, width * sizeof(float));
        part.hashes[part.count++] = all.hashes[i];
    }
    return part;
}

static void update_model(struct model *m, const struct row_update *update)
{
    const size_t width = m->table->width;
    float *sums = calloc(m->key_count, width * sizeof *sums);
    bool *has = calloc(m->key_count, sizeof *has), plain = true;
    assert_true(sums && has);
    for (uint32_t t = 0; t < update->term_count; t++)
        plain &= update->terms[t].weight == update->total_weight;
    for (const struct row_term *term = update->terms; term < update->terms + update->term_count;
         term++) {
        for (size_t i = 0; i < term->count; i++) {
            const uint32_t key = model_key(term->hashes[i]);
            for (size_t x = 0; x < width; x++) {
                volatile float product =
                    (plain ? 1 : term->weight) * term->gradients[i * width + x];
                sums[key * width + x] += product;
            }
            has[key] = true;
        }
    }
    m->updates++;
    for (uint32_t key = 0; key < m->key_count; key++) {
        for (size_t x = 0; has[key] && !plain && x < width; x++)
            sums[key * width + x] /= update->total_weight;
        if (has[key])
            model_step_row(m, key, sums + key * width, update->tuning, update->step);
    }
    model_evict(m, false);
    model_evict(m, true);
    free(sums);
    free(has);
}

static void update_table(struct world *w, uint32_t table)
{
    const union tuning tuning = usual_tuning(w->models[table].optimizer.kind);
    const bool plain = below(w, 2);
    struct keys keys[TERMS], parts[TERMS];
    struct row_term terms[TERMS];
    struct row_update update = {table, w->step, &tuning, terms, below(w, TERMS + 1), 7, NULL};
    const uint32_t count = update.term_count;
    for (uint32_t t = 0; t < count; t++) {
        keys[t] = draw_keys(w, table);
        terms[t] = (struct row_term){keys[t].hashes, keys[t].rows, keys[t].count,
                                     plain ? 7 : (float)t + 1};
    }
    update_model(&w->models[table], &update);
    for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++) {
        for (uint32_t t = 0; t < count; t++) {
            parts[t] = part_of(w, table, keys[t], shelf);
            terms[t] =
                (struct row_term){parts[t].hashes, parts[t].rows, parts[t].count, terms[t].weight};
        }
        shelf_update(w->shelves[shelf], &update);
        for (uint32_t t = 0; t < count; t++)
            keys_free(parts[t]);
    }
    for (uint32_t t = 0; t < count; t++)
        keys_free(keys[t]);
}

static void import(struct world *w, uint32_t table)
{
    struct model *m = &w->models[table];
    struct keys keys = draw_keys(w, table);
    for (size_t i = 0; i < keys.count; i++) {
        const uint32_t key = model_key(keys.hashes[i]);
        if (m->rows[key].state != STORED || m->rows[key].uses == 0)
            model_store(m, key, keys.rows + i * m->table->width, w->step);
    }
    for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++) {
        struct keys part = part_of(w, table, keys, shelf);
        shelf_set(w->shelves[shelf], table, part.hashes, part.rows, part.count);
        keys_free(part);
    }
    keys_free(keys);
}

/* Leaves the rows in `part`. If it `refreshes`, they hold those of the step before. */
static void look_up(struct world *w, uint32_t table, uint32_t shelf, struct keys part,
                    bool refreshes)
{
    struct model *m = &w->models[table];
    const size_t width = m->table->width;
    struct keys got = keys_for(part.count);
    uint8_t *changed = (uint8_t *)got.hashes;
    struct row_lookup lookup = {table,
                                w->step,
                                part.hashes,
                                part.count,
                                below(w, 2),
                                got.rows,
                                refreshes ? changed : NULL,
                                w->step - 1,
                                NULL};
    uint32_t written = shelf_read(w->shelves[shelf], &lookup);
    for (size_t i = 0; i < part.count; i++) {
        const uint32_t key = model_key(part.hashes[i]);
        if (!refreshes || changed[i / 8] >> i % 8 & 1)
            memcpy(part.rows + i * width, got.rows + got.count++ * width, width * sizeof(float));
        assert_memory_equal(part.rows + i * width, model_value(m, key), width * sizeof(float));
        if (lookup.creates && table_is_plain(m->table) && m->rows[key].state == ABSENT)
            model_store(m, key, model_value(m, key), 0);
    }
    assert_int_equal(written, got.count);
    keys_free(got);
}

static void begin_reading(struct world *w, struct reading *r, struct cut_options options)
{
    *r = (struct reading){.options = options, .open = true};
    for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++)
        assert_non_null(r->cuts[shelf] = shelf_cut(w->shelves[shelf], options));
    for (uint32_t table = 0; table < w->tables.spec.n_tables; table++) {
        assert_non_null(r->rows[table] = calloc(w->key_count, sizeof(struct model_row)));
        memcpy(r->rows[table], w->models[table].rows, w->key_count * sizeof(struct model_row));
        r->updates[table] = w->models[table].updates;
    }
}

static void check_block(struct world *w, struct reading *r, const struct row_block *block)
{
    const struct model *m = &w->models[block->table];
    const uint32_t floats = r->options.values_only ? m->table->width : m->floats;
    assert_int_equal(block->updates, r->updates[block->table]);
    assert_true(block->floats == floats || (block->floats == 0 && !r->options.values_only));
    const char *at = block->records;
    for (uint32_t i = 0; i < block->count;
         i++, at += sizeof(struct row_record) + block->floats * sizeof(float)) {
        struct row_record record;
        memcpy(&record, at, sizeof record);
        assert_in_range(model_key(record.hash), 0, w->key_count - 1);
        struct model_row *row = &r->rows[block->table][model_key(record.hash)];
        assert_int_equal(row->state, block->floats ? STORED : CANDIDATE);
        assert_int_equal(record.uses, row->uses);
        if (row->uses > 0)
            assert_int_equal(record.step, row->step);
        assert_memory_equal(at + sizeof record, row->floats, block->floats * sizeof(float));
        row->state = ABSENT;
    }
}

static void end_reading(struct world *w, struct reading *r)
{
    for (uint32_t table = 0; table < w->tables.spec.n_tables; table++) {
        const uint64_t base = w->tables.each[table].max_rows ? 0 : r->options.base;
        for (const struct model_row *row = r->rows[table]; row < r->rows[table] + w->key_count;
             row++)
            assert_true(row->state == ABSENT || row->step < base ||
                        (row->state == CANDIDATE && r->options.values_only));
        for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++)
            assert_true(r->has_block[shelf][table]);
        free(r->rows[table]);
    }
    r->open = false;
}

static void read_some(struct world *w, struct reading *r, uint32_t blocks)
{
    uint32_t ended = 0;
    for (uint32_t shelf = 0; r->open && shelf < w->shelf_count; shelf++) {
        for (uint32_t i = 0; i < blocks && r->cuts[shelf]; i++) {
            const size_t room = sizeof(struct row_record) + sizeof(float[3 * MODEL_WIDTH]) +
                                below(w, 4ULL * w->key_count);
            struct saved_block *saved = malloc(sizeof *saved + room);
            assert_non_null(saved);
            *saved = (struct saved_block){.block.records = saved + 1};
            const int more = cut_next(r->cuts[shelf], &saved->block, room, &(struct error){0});
            assert_in_range(more, 0, 1);
            if (more) {
                check_block(w, r, &saved->block);
                r->has_block[shelf][saved->block.table] = true;
            } else {
                cut_close(r->cuts[shelf]);
                r->cuts[shelf] = NULL;
            }
            if (more && r == &w->checkpoint) {
                *w->chain_end = saved;
                w->chain_end = &saved->next;
            } else {
                free(saved);
            }
        }
        ended += !r->cuts[shelf];
    }
    if (r->open && ended == w->shelf_count)
        end_reading(w, r);
}

static void drop_chain(struct world *w)
{
    for (struct saved_block *next; w->chain; w->chain = next) {
        next = w->chain->next;
        free(w->chain);
    }
    w->chain_end = &w->chain;
    w->chain_step = w->chain_length = 0;
}

static void begin_checkpoint(struct world *w)
{
    if (w->chain_length == LONGEST_CHAIN)
        drop_chain(w);
    begin_reading(w, &w->checkpoint, (struct cut_options){w->step, w->chain_step, false});
    w->chain_step = w->step;
    w->chain_length++;
}

static void make_shelves(struct world *w)
{
    w->shelf_count = 1 + below(w, MOST_SHELVES);
    for (uint32_t i = 0; i < w->shelf_count; i++)
        assert_non_null(w->shelves[i] = shelf_create(
                            &(struct shelf_config){&w->tables.spec, &w->memory, .cold = w->cold}));
}

/* With a last checkpoint, whose cuts outlive them. */
static void end_shelves(struct world *w)
{
    read_some(w, &w->checkpoint, UINT32_MAX);
    begin_checkpoint(w);
    for (uint32_t i = 0; i < w->shelf_count; i++) {
        assert_int_equal(shelf_refusals(w->shelves[i]), 0);
        shelf_destroy(w->shelves[i]);
    }
    read_some(w, &w->checkpoint, UINT32_MAX);
    read_some(w, &w->export, UINT32_MAX);
    assert_int_equal(w->memory.used_bytes, 0);
    assert_int_equal(w->memory.cut_bytes, 0);
}

static void restart(struct world *w)
{
    end_shelves(w);
    make_shelves(w);
    for (const struct saved_block *saved = w->chain; saved; saved = saved->next) {
        const size_t bytes = sizeof(struct row_record) + saved->block.floats * sizeof(float);
        char *records = malloc(saved->block.count * bytes + 1);
        assert_non_null(records);
        for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++) {
            struct row_block part = saved->block;
            part.records = records;
            part.count = 0;
            for (uint32_t i = 0; i < saved->block.count; i++) {
                const char *record = (char *)saved->block.records + i * bytes;
                if (shelf_of(w, part.table, cold_key(record)) == shelf)
                    memcpy(records + part.count++ * bytes, record, bytes);
            }
            assert_int_equal(shelf_load(w->shelves[shelf], &part, &(struct error){0}), 0);
        }
        free(records);
    }
    drop_chain(w);
}

/* After an update. Entries that are too old count until they have been freed. */
static void check_counts(struct world *w, uint32_t table, bool tidied)
{
    const struct model *m = &w->models[table];
    struct table_counts counts = {0};
    for (uint32_t shelf = 0; shelf < w->shelf_count; shelf++)
        shelf_count(w->shelves[shelf], table, &counts);
    uint64_t by_state[3] = {0};
    for (uint32_t key = 0; key < w->key_count; key++)
        by_state[m->rows[key].state]++;
    const bool exact = tidied || !m->table->max_age;
    assert_in_range(counts.rows, by_state[STORED], exact ? by_state[STORED] : w->key_count);
    assert_in_range(counts.candidates, by_state[CANDIDATE],
                    exact ? by_state[CANDIDATE] : w->key_count);
    assert_in_range(counts.cold_rows, 0, counts.rows);
    assert_true(!m->table->max_rows || counts.rows <= m->table->max_rows);
    w->most_cold = max_u64(w->most_cold, counts.cold_rows);
}

static void take_step(struct world *w)
{
    const uint32_t tables = (uint32_t)w->tables.spec.n_tables, ahead = below(w, tables);
    const uint32_t shelf = below(w, w->shelf_count);
    struct keys keys = draw_keys(w, ahead), part = part_of(w, ahead, keys, shelf);
    look_up(w, ahead, shelf, part, false);
    for (uint32_t table = 0; table < tables; table++) {
        update_table(w, table);
        read_some(w, &w->checkpoint, below(w, 3));
        read_some(w, &w->export, below(w, 2));
    }
    const bool tidies = below(w, 8) == 0;
    for (uint32_t i = 0; tidies && i < 32 * w->shelf_count; i++)
        shelf_tidy(w->shelves[i % w->shelf_count]);
    for (uint32_t table = 0; table < tables; table++)
        check_counts(w, table, tidies);
    if (below(w, 10) == 0)
        import(w, below(w, tables));
    w->step++;
    for (uint32_t table = 0; table < tables; table++)
        model_age(&w->models[table], w->step);
    look_up(w, ahead, shelf, part, true);
    keys_free(keys);
    keys_free(part);
}

static void run(struct world *w, uint64_t steps, uint64_t limit_bytes)
{
    w->memory.limit_bytes = limit_bytes;
    for (uint32_t table = 0; table < w->tables.spec.n_tables; table++)
        model_init(&w->models[table], &w->tables, table, w->key_count);
    drop_chain(w);
    make_shelves(w);
    while (w->step < steps) {
        take_step(w);
        if (!w->checkpoint.open && below(w, 3) == 0)
            begin_checkpoint(w);
        if (!w->export.open && below(w, 10) == 0)
            begin_reading(w, &w->export, (struct cut_options){w->step, 0, true});
        if (w->cold && below(w, 10) == 0)
            w->memory.limit_bytes = limit_bytes / 4 * (1 + below(w, 8));
        if (w->step % (steps / 4) == steps / 5)
            restart(w);
    }
    end_shelves(w);
    drop_chain(w);
    for (uint32_t table = 0; table < w->tables.spec.n_tables; table++)
        model_free(&w->models[table]);
    assert_int_equal(w->most_cold > w->key_count / 8, w->cold != NULL);
}

static void run_every_kind(struct cold_store *cold, uint64_t limit_bytes)
{
    const char *seeds = getenv("SHELF_SEEDS");
    for (uint64_t seed = 1; seed <= (seeds ? strtoull(seeds, NULL, 10) : 2); seed++) {
        struct world w = {.random = seed, .key_count = 6000, .batch = 600, .cold = cold};
        tables_add(&w.tables, OPTIMIZER_SGD, 16);
        tables_add(&w.tables, OPTIMIZER_ADAGRAD, 1 + below(&w, MODEL_WIDTH))->admit_after = 3;
        tables_add(&w.tables, OPTIMIZER_ADAM, 5)->max_age = 1 + below(&w, 12);
        tables_add(&w.tables, OPTIMIZER_ROWWISE_ADAGRAD, 17)->max_rows = seed % 2 ? 2501 : 7;
        Pb__Table *all = tables_add(&w.tables, OPTIMIZER_FTRL, 9);
        all->admit_after = 2;
        all->max_age = 9;
        all->max_rows = 300 + below(&w, 800);
        Pb__Table *both = tables_add(&w.tables, OPTIMIZER_SGD, 1);
        both->admit_after = 2;
        both->max_age = 6;
        run(&w, 200, limit_bytes);
    }
}

static void shelves_in_memory_match_the_model(void **state UNUSED)
{
    run_every_kind(NULL, UINT64_MAX);
}

static void so_do_shelves_that_spill(void **state UNUSED)
{
    struct cold_in_memory cold = cold_in_memory(UINT64_MAX);
    run_every_kind(&cold.store, 1 * MIB);
    assert_int_equal(cold.files, 0);
}

static void so_do_shelves_that_spill_to_disk(void **state UNUSED)
{
    struct cold_store *cold = cold_store_open("rows", &(struct log){0}, &(struct error){0});
    assert_non_null(cold);
    run_every_kind(cold, 1 * MIB);
    cold_store_close(cold);
}

static void so_does_a_table_with_more_buckets_than_sections(void **state UNUSED)
{
    struct world w = {.random = 1, .key_count = 150000, .batch = 60000};
    tables_add(&w.tables, OPTIMIZER_SGD, 2)->max_rows = 66001;
    assert_int_equal(table_bucket_bits(w.tables.each), 8);
    run(&w, 12, UINT64_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shelves_in_memory_match_the_model),
        cmocka_unit_test(so_do_shelves_that_spill),
        scratch_test(so_do_shelves_that_spill_to_disk),
        cmocka_unit_test(so_does_a_table_with_more_buckets_than_sections),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
