/* One shelf at its limits: of memory, of the disk, and of its terms. */
#include <signal.h>
#include <sys/resource.h>

#include "proto/bounds.h"
#include "psd/cold_store.h"
#include "tests/unit/cold_in_memory.h"
#include "tests/unit/tables.h"
#include "tests/unit/testing.h"

enum {
    BATCH = 500,
    WIDTH = 16
};

struct fixture {
    struct tables tables;
    struct row_memory memory;
    struct shelf *shelf;
    uint64_t step, peak_bytes;
};

/* Rows start at zero, and each push adds their key. */
static Pb__Table *add_table(struct fixture *f, uint32_t width)
{
    Pb__Table *table = tables_add(&f->tables, OPTIMIZER_SGD, width);
    table->init_scale = 0;
    return table;
}

static void open_shelf(struct fixture *f, uint64_t limit_bytes, struct cold_store *cold)
{
    f->memory.limit_bytes = limit_bytes;
    f->shelf = shelf_create(&(struct shelf_config){&f->tables.spec, &f->memory, .cold = cold});
    assert_non_null(f->shelf);
}

static void close_shelf(struct fixture *f)
{
    shelf_destroy(f->shelf);
    assert_int_equal(f->memory.used_bytes, 0);
}

/* A step for each batch of the keys. */
static void push(struct fixture *f, uint32_t table, int64_t first, int64_t end)
{
    const size_t width = f->tables.each[table].width;
    uint64_t hashes[BATCH];
    float *gradients = calloc(BATCH, width * sizeof *gradients);
    assert_non_null(gradients);
    while (first < end) {
        struct row_term term = {hashes, gradients, 0, 1};
        for (; term.count < BATCH && first < end; first++) {
            hashes[term.count] = key_hash(first);
            gradients[++term.count * width - 1] = (float)-first;
        }
        shelf_update(f->shelf, &(struct row_update){table, f->step++, &(union tuning){.rate = 1},
                                                    &term, 1, 1, NULL});
        f->peak_bytes = max_u64(f->peak_bytes, f->memory.used_bytes);
    }
    free(gradients);
}

/* How many of the keys have had so many pushes. The others must have had none. */
static uint64_t count_pushed(struct fixture *f, uint32_t table, int64_t first, int64_t end,
                             int pushes)
{
    const size_t width = f->tables.each[table].width;
    uint64_t hashes[BATCH], count = 0;
    float *rows = calloc(BATCH, width * sizeof *rows);
    assert_non_null(rows);
    for (; first < end; first += BATCH) {
        struct row_lookup lookup = {table, f->step, hashes, .rows = rows};
        for (; lookup.count < BATCH && first + lookup.count < end; lookup.count++)
            hashes[lookup.count] = key_hash(first + lookup.count);
        shelf_read(f->shelf, &lookup);
        for (uint32_t i = 0; i < lookup.count; i++) {
            const float last = rows[(i + 1) * width - 1];
            assert_true(last == 0 || last == (float)((first + i) * pushes));
            count += last != 0;
        }
        f->peak_bytes = max_u64(f->peak_bytes, f->memory.used_bytes);
    }
    free(rows);
    return count;
}

static struct table_counts counts_of(struct fixture *f, uint32_t table)
{
    struct table_counts counts = {0};
    shelf_count(f->shelf, table, &counts);
    return counts;
}

/* Reads and closes it, and loads it into `to` unless that is NULL. Returns its records, or -1. */
static int64_t drain(struct cut *cut, struct shelf *to, struct error *error)
{
    static char records[256 * KIB];
    struct row_block block = {.records = records};
    int64_t count = 0;
    int more;
    while ((more = cut_next(cut, &block, sizeof records, error)) > 0 &&
           (!to || (more = shelf_load(to, &block, error)) == 0))
        count += block.count;
    cut_close(cut);
    return more < 0 ? -1 : count;
}

static struct cut *cut_now(struct fixture *f, uint64_t base)
{
    return shelf_cut(f->shelf, (struct cut_options){f->step, base, false});
}

static void a_new_row_depends_on_the_seed_the_name_and_the_key(void **state UNUSED)
{
    struct fixture f = {0};
    for (int i = 0; i < 4; i++)
        tables_add(&f.tables, OPTIMIZER_SGD, 2)->name = i == 1 ? "other" : "users";
    f.tables.each[2].seed = 1;
    open_shelf(&f, MIB, NULL);
    assert_in_range(f.memory.used_bytes, 1, 4 * 6 * KIB);
    float rows[4][4];
    for (uint32_t i = 0; i < 4; i++)
        shelf_read(f.shelf, &(struct row_lookup){i, i, (uint64_t[]){key_hash(-5), 0}, 2, i == 3,
                                                 .rows = rows[i]});
    assert_memory_equal(rows[0], rows[3], sizeof *rows);
    assert_true(rows[0][0] != rows[1][0] && rows[0][0] != rows[2][0] && rows[0][0] != rows[0][2]);
    /* A job that resumes under another release goes on with the same new rows. */
    assert_memory_equal(
        rows[0], ((float[]){-0.20514971F, 0.276321828F, 0.187329948F, 0.423454702F}), sizeof *rows);
    assert_int_equal(counts_of(&f, 0).rows, 0);
    assert_int_equal(counts_of(&f, 3).rows, 2);
    close_shelf(&f);
}

static void a_full_shelf_refuses_new_rows_and_loses_none(void **state UNUSED)
{
    struct fixture f = {0};
    add_table(&f, WIDTH);
    open_shelf(&f, MIB, NULL);
    push(&f, 0, 1, 20001);
    const struct table_counts full = counts_of(&f, 0);
    assert_in_range(f.peak_bytes, MIB - MIB / 32, MIB);
    assert_in_range(full.rows, MIB / 120, MIB / 80);
    assert_int_equal(shelf_refusals(f.shelf), 20000 - full.rows);
    assert_int_equal(count_pushed(&f, 0, 1, 20001, 1), full.rows);
    push(&f, 0, 1, 5001);
    assert_int_equal(count_pushed(&f, 0, 1, 5001, 2), 5000);

    struct fixture small = {0};
    add_table(&small, WIDTH);
    open_shelf(&small, MIB / 2, NULL);
    struct error error;
    assert_int_equal(drain(cut_now(&f, 0), small.shelf, &error), -1);
    assert_contains(error.text, "--max-memory");
    close_shelf(&small);

    f.memory.limit_bytes = 4 * MIB;
    push(&f, 0, 30000, 40000);
    assert_int_equal(counts_of(&f, 0).rows, full.rows + 10000);
    close_shelf(&f);
}

static void a_cut_makes_no_row_be_refused_and_fails_before_it_takes_too_much(void **state UNUSED)
{
    struct fixture f = {0};
    add_table(&f, 1024);
    open_shelf(&f, 26 * MIB, NULL);
    push(&f, 0, 1, 5001);
    struct cut *cut = cut_now(&f, 0);
    push(&f, 0, 1, 3001);
    push(&f, 0, 5001, 6001);
    assert_true(f.memory.used_bytes > f.memory.limit_bytes);
    struct error error;
    assert_int_equal(drain(cut, NULL, &error), 5000);

    cut = cut_now(&f, 0);
    push(&f, 0, 1, 6001);
    assert_int_equal(drain(cut, NULL, &error), -1);
    assert_contains(error.text, "--max-memory");
    assert_int_equal(count_pushed(&f, 0, 1, 3001, 3), 3000);
    assert_int_equal(shelf_refusals(f.shelf), 0);
    close_shelf(&f);
}

static void a_replica_makes_no_served_row_be_refused(void **state UNUSED)
{
    struct fixture f = {0};
    add_table(&f, WIDTH);
    open_shelf(&f, MIB, NULL);
    struct fixture replica = {.tables = f.tables};
    replica.shelf =
        shelf_create(&(struct shelf_config){&f.tables.spec, &f.memory, .of_replica = true});
    push(&replica, 0, 1, 6001);
    assert_false(shelf_is_crowded(replica.shelf, 7));
    push(&f, 0, 1, 8001);
    assert_int_equal(shelf_refusals(f.shelf), 0);
    assert_true(shelf_is_crowded(replica.shelf, 8));
    push(&replica, 0, 8001, 9001);
    assert_true(shelf_has_refused(replica.shelf));

    shelf_serve(replica.shelf);
    push(&f, 0, 8001, 9001);
    assert_true(shelf_has_refused(f.shelf));
    f.memory.served_limit_bytes = 2 * MIB;
    push(&f, 0, 9001, 10001);
    assert_int_equal(count_pushed(&f, 0, 9001, 10001, 1), 1000);
    shelf_destroy(replica.shelf);
    close_shelf(&f);
    assert_int_equal(f.memory.served_bytes, 0);
}

static void only_what_has_changed_is_given_again(void **state UNUSED)
{
    struct fixture f = {0};
    add_table(&f, 1);
    open_shelf(&f, MIB, NULL);
    push(&f, 0, 1, 2001);
    const uint64_t base = f.step, hashes[] = {key_hash(1), key_hash(7), key_hash(-1)};
    assert_int_equal(drain(cut_now(&f, 0), NULL, &(struct error){0}), 2000);
    push(&f, 0, 7, 10);
    assert_int_equal(drain(cut_now(&f, base), NULL, &(struct error){0}), 3);
    uint8_t changed = 0;
    float rows[3];
    struct row_lookup lookup = {0, f.step, hashes, 3, true, rows, &changed, base, NULL};
    assert_int_equal(shelf_read(f.shelf, &lookup), 1);
    assert_true(changed == 2 && rows[0] == 14);

    /* In async mode, an update may be of a step before a lookup's or a cut's. */
    lookup.since = lookup.step = f.step = 100;
    shelf_read(f.shelf, &lookup);
    f.step = 50;
    push(&f, 0, 1, 2);
    changed = 0;
    shelf_read(f.shelf, &lookup);
    assert_true(changed & 1);
    f.step = 200;
    cut_close(cut_now(&f, 0));
    f.step = 60;
    push(&f, 0, 1, 2);
    assert_int_equal(drain(cut_now(&f, 200), NULL, &(struct error){0}), 1);
    close_shelf(&f);
}

static void old_rows_give_their_memory_back_and_stay_gone(void **state UNUSED)
{
    struct fixture f = {0};
    add_table(&f, WIDTH)->max_age = 10;
    open_shelf(&f, MIB, NULL);
    push(&f, 0, 1, 100001);
    assert_int_equal(shelf_refusals(f.shelf), 0);
    f.step += 5;
    push(&f, 0, 1, 2);
    f.tables.each[0].max_age = 0;
    shelf_retune(f.shelf, &f.tables.spec);
    assert_int_equal(count_pushed(&f, 0, 2, 100001, 1), 5 * BATCH);

    f.tables.each[0].max_age = 1;
    shelf_retune(f.shelf, &f.tables.spec);
    push(&f, 0, 1, 2);
    shelf_tidy(f.shelf);
    shelf_tidy(f.shelf);
    assert_int_equal(counts_of(&f, 0).rows, 1);
    assert_in_range(counts_of(&f, 0).memory_bytes, 1, MIB / 64);
    close_shelf(&f);
}

static void tables_and_shelves_that_come_late_get_their_share_of_memory(void **state UNUSED)
{
    struct cold_store *cold = cold_store_open("rows", &(struct log){0}, &(struct error){0});
    struct fixture f = {0};
    add_table(&f, WIDTH);
    add_table(&f, WIDTH);
    add_table(&f, WIDTH)->admit_after = 2;
    open_shelf(&f, 4 * MIB, cold);
    for (uint32_t table = 0; table < 2; table++)
        push(&f, table, 1, 100001);
    assert_in_range(counts_of(&f, 1).memory_bytes, MIB, 2 * MIB);
    push(&f, 2, 1, 200001);
    assert_in_range(f.peak_bytes, 3 * MIB, 4 * MIB);

    struct shelf *first = f.shelf;
    open_shelf(&f, 4 * MIB, cold);
    for (int64_t key = 1; key < 50001; key += BATCH) {
        push(&f, 0, key, key + BATCH);
        shelf_tidy(first);
    }
    assert_in_range(counts_of(&f, 0).memory_bytes, MIB / 2, 2 * MIB);
    assert_in_range(f.memory.used_bytes, 3 * MIB, 4 * MIB);
    shelf_destroy(f.shelf);

    f.shelf = first;
    push(&f, 2, 1, 1001);
    assert_int_equal(count_pushed(&f, 2, 1, 2001, 1), 1000);
    assert_int_equal(count_pushed(&f, 0, 1, 100001, 1), 100000);
    close_shelf(&f);
    cold_store_close(cold);
}

/* The disk has room for about so many rows until `mend` is called. */
static void fill_the_disk(struct cold_store *cold, int64_t room, void (*mend)(struct cold_store *))
{
    struct fixture f = {0};
    add_table(&f, WIDTH);
    open_shelf(&f, MIB, cold);
    const int64_t end = 2 * room + 10000;
    push(&f, 0, 1, end);
    const struct table_counts full = counts_of(&f, 0);
    assert_in_range(full.cold_rows, room / 2, room + room / 2);
    assert_int_equal(full.rows + full.refused, end - 1);
    push(&f, 0, 1, 10001);
    assert_int_equal(count_pushed(&f, 0, 1, 10001, 2) + count_pushed(&f, 0, 10001, end, 1),
                     full.rows);
    assert_in_range(f.peak_bytes, MIB / 2, MIB + MIB / 2);

    mend(cold);
    shelf_tidy(f.shelf);
    push(&f, 0, end, end + 20000);
    assert_int_equal(counts_of(&f, 0).refused, full.refused);
    assert_int_equal(drain(cut_now(&f, 0), NULL, &(struct error){0}), full.rows + 20000);
    close_shelf(&f);
}

static void add_room(struct cold_store *cold)
{
    CONTAINER_OF(cold, struct cold_in_memory, store)->room = UINT64_MAX;
}

static void a_full_disk_refuses_new_rows_and_loses_none(void **state UNUSED)
{
    struct cold_in_memory cold = cold_in_memory(20000);
    fill_the_disk(&cold.store, 20000, add_room);
}

static void a_replica_on_a_full_disk_makes_no_served_row_be_refused(void **state UNUSED)
{
    struct cold_in_memory cold = cold_in_memory(20000);
    struct fixture f = {0};
    add_table(&f, WIDTH);
    open_shelf(&f, 2 * MIB, &cold.store);
    struct fixture replica = {.tables = f.tables};
    replica.shelf =
        shelf_create(&(struct shelf_config){&f.tables.spec, &f.memory, &cold.store, true});
    push(&replica, 0, 1, 25001);
    assert_false(shelf_is_crowded(replica.shelf, 7));
    push(&replica, 0, 25001, 60001);
    assert_true(shelf_is_crowded(replica.shelf, 7));
    push(&f, 0, 1, 8001);
    assert_int_equal(count_pushed(&f, 0, 1, 8001, 1), 8000);
    shelf_destroy(replica.shelf);
    close_shelf(&f);
}

static void limit_files(rlim_t bytes)
{
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = min_u64(bytes, limit.rlim_max);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static void lift_limit(struct cold_store *cold UNUSED)
{
    limit_files(RLIM_INFINITY);
}

static void keep_line(void *to, int level UNUSED, const char *line)
{
    assert_string_equal(to, "");
    snprintf(to, sizeof(struct error), "%s", line);
}

static void so_does_a_file_that_cannot_grow(void **state UNUSED)
{
    struct error logged = {""};
    const struct log log = {keep_line, logged.text, LOG_INFO};
    struct cold_store *cold = cold_store_open("rows", &log, &(struct error){0});
    signal(SIGXFSZ, SIG_IGN);
    limit_files(9 * MIB);
    fill_the_disk(cold, 70000, lift_limit);
    assert_contains(logged.text, "rows takes no more rows");
    cold_store_close(cold);
}

static void the_widest_rows_spill_and_leave_no_file(void **state UNUSED)
{
    struct error error;
    assert_null(cold_store_open("/dev/null/rows", &(struct log){0}, &error));
    assert_contains(error.text, "--table-dir");
    struct cold_store *cold = cold_store_open("a/rows", &(struct log){0}, &error);
    struct fixture f = {0};
    add_table(&f, MAX_TABLE_WIDTH);
    open_shelf(&f, 16 * MIB, cold);
    push(&f, 0, 1, 601);
    push(&f, 0, 1, 601);
    assert_in_range(f.peak_bytes, 8 * MIB, 16 * MIB);
    assert_int_equal(rmdir("a/rows"), 0);
    assert_int_equal(count_pushed(&f, 0, 1, 601, 2), 600);
    close_shelf(&f);
    cold_store_close(cold);
}

static void rows_that_go_leave_the_disk_too(void **state UNUSED)
{
    for (int by_age = 0; by_age < 2; by_age++) {
        struct cold_in_memory cold = cold_in_memory(15000);
        struct fixture f = {0};
        *(by_age ? &add_table(&f, WIDTH)->max_age : &add_table(&f, WIDTH)->max_rows) =
            by_age ? 20 : 10000;
        open_shelf(&f, MIB, &cold.store);
        push(&f, 0, 1, 60001);
        assert_in_range(counts_of(&f, 0).cold_rows, 2000, 15000);
        assert_int_equal(shelf_refusals(f.shelf), 0);
        close_shelf(&f);
    }
}

static void a_limit_on_rows_that_comes_later_counts_the_cold_ones(void **state UNUSED)
{
    struct cold_in_memory cold = cold_in_memory(UINT64_MAX);
    struct fixture f = {0};
    add_table(&f, WIDTH);
    open_shelf(&f, 2 * MIB, &cold.store);
    /* They are all of one bucket, whose share is then 256. */
    uint64_t hashes[BATCH], random = 1;
    for (size_t i = 0; i < BATCH; i++)
        hashes[i] = random_next(&random) >> MAX_BUCKET_BITS;
    shelf_set(f.shelf, 0, hashes, (float[BATCH * WIDTH]){0}, BATCH);
    push(&f, 0, 1, 30001);
    f.tables.each[0].max_rows = 256 << MAX_BUCKET_BITS;
    shelf_retune(f.shelf, &f.tables.spec);
    push(&f, 0, 30001, 30002);
    const uint64_t rows = counts_of(&f, 0).rows;
    assert_in_range(rows, 30001 + 230, 30001 + 248);
    f.tables.each[0].max_rows = 0;
    shelf_retune(f.shelf, &f.tables.spec);
    assert_int_equal(drain(cut_now(&f, 0), NULL, &(struct error){0}), rows);
    assert_int_equal(count_pushed(&f, 0, 1, 30002, 1), 30001);
    close_shelf(&f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_row_depends_on_the_seed_the_name_and_the_key),
        cmocka_unit_test(a_full_shelf_refuses_new_rows_and_loses_none),
        cmocka_unit_test(a_cut_makes_no_row_be_refused_and_fails_before_it_takes_too_much),
        cmocka_unit_test(a_replica_makes_no_served_row_be_refused),
        cmocka_unit_test(only_what_has_changed_is_given_again),
        cmocka_unit_test(old_rows_give_their_memory_back_and_stay_gone),
        scratch_test(tables_and_shelves_that_come_late_get_their_share_of_memory),
        cmocka_unit_test(a_full_disk_refuses_new_rows_and_loses_none),
        scratch_test(so_does_a_file_that_cannot_grow),
        cmocka_unit_test(a_replica_on_a_full_disk_makes_no_served_row_be_refused),
        scratch_test(the_widest_rows_spill_and_leave_no_file),
        cmocka_unit_test(rows_that_go_leave_the_disk_too),
        cmocka_unit_test(a_limit_on_rows_that_comes_later_counts_the_cold_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
