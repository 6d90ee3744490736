/* The row files of checkpoints: chains, damage to any bit, deleting, and sorting for an export. */
#include <fcntl.h>
#include <glob.h>

#include "psd/store/folder.h"
#include "psd/store/row_file.h"
#include "psd/store/sorter.h"
#include "tests/unit/stored_tables.h"
#include "tests/unit/testing.h"

#define KEYS 1000

static struct error error;
static struct row_memory memory = {.limit_bytes = GIB};

static struct part part_of(uint64_t step)
{
    return part_at((struct point){7, 1, step, 0}, 0, 1);
}

static struct shelves *new_shelves(uint32_t lane_count)
{
    struct tensors *tensors = stored_tables_create(part_of(0), &error);
    assert_non_null(tensors);
    struct shelf_config config = {tensors->job.spec, .memory = &memory};
    struct shelves *shelves = shelves_create(&config, lane_count);
    assert_non_null(shelves);
    tensors_destroy(tensors);
    return shelves;
}

/* Gives `count` keys of each table a gradient, from `first` on. */
static void take_step(struct shelf *shelf, uint64_t step, int64_t first, uint32_t count)
{
    uint64_t hashes[KEYS];
    float gradients[KEYS * STORED_WIDTH];
    for (uint32_t i = 0; i < count; i++)
        hashes[i] = key_hash(first + i);
    for (uint32_t i = 0; i < count * STORED_WIDTH; i++)
        gradients[i] = (float)(i + step);
    union tuning tuning = usual_tuning(OPTIMIZER_SGD);
    struct row_term term = {hashes, gradients, count, 1};
    for (uint32_t table = 0; table < STORED_TABLES; table++)
        shelf_update(shelf, &(struct row_update){table, step, &tuning, &term, 1, 1, NULL});
}

/* Adds a file to the chain. */
static void save(struct shelf *shelf, uint64_t step, struct row_chain *chain)
{
    struct tensors *tensors = stored_tables_create(part_of(step), &error);
    uint64_t base = chain->count ? chain->links[chain->count - 1].step : 0;
    struct cut *cut = shelf_cut(shelf, (struct cut_options){step, .base = base});
    struct row_save rows = {{1, .each = {cut}}, *chain};
    assert_int_equal(checkpoint_write_rows(".", tensors, &rows, &error), 0);
    checkpoint_tidy(".", tensors->part);
    *chain = rows.chain;
    tensors_destroy(tensors);
}

static enum part_state load(struct shelves *shelves, uint64_t step)
{
    return checkpoint_read_rows(".", part_of(step), &(struct row_load){shelves, .step = step},
                                &error);
}

static void look_up(struct shelf *shelf, uint32_t table, uint64_t step, uint64_t hash, float *row)
{
    shelf_read(shelf, &(struct row_lookup){table, step, &hash, 1, .rows = row});
}

static void a_chain_gives_back_the_shelf_on_any_lanes(void **state UNUSED)
{
    struct shelves *written = new_shelves(1), *read = new_shelves(3);
    struct row_chain chain = {0};
    for (uint64_t step = 0; step < 8; step++) {
        take_step(written->each[0], step, 70 * (int64_t)step, 200);
        save(written->each[0], step + 1, &chain);
    }
    assert_int_equal(load(read, 8), PART_GOOD);
    for (uint32_t table = 0; table < STORED_TABLES; table++) {
        for (int64_t key = 0; key < KEYS; key++) {
            uint64_t hash = key_hash(key);
            uint32_t section = hash_section(hash, table == LIMITED ? 0 : MAX_BUCKET_BITS);
            float expected[STORED_WIDTH], found[STORED_WIDTH];
            look_up(written->each[0], table, 8, hash, expected);
            look_up(read->each[section_lane(section, 1, 3)], table, 8, hash, found);
            assert_memory_equal(expected, found, sizeof found);
        }
    }
    /* What had grown too old takes no room. */
    struct table_counts counts = {0};
    for (uint32_t lane = 0; lane < read->count; lane++)
        shelf_count(read->each[lane], AGING, &counts);
    assert_int_equal(counts.rows + counts.candidates, 200 + 70 * (STORED_AGE - 1));
    shelves_destroy(written);
    shelves_destroy(read);
    assert_int_equal(memory.used_bytes, 0);
}

static void flip(const char *path, uint64_t bit)
{
    int fd = open(path, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(fd, &byte, 1, (off_t)bit / 8), 1);
    byte ^= 1U << (bit % 8);
    assert_int_equal(pwrite(fd, &byte, 1, (off_t)bit / 8), 1);
    close(fd);
}

static void notices_any_flipped_bit(void **state UNUSED)
{
    struct shelves *shelves = new_shelves(1);
    struct row_chain chain = {0};
    take_step(shelves->each[0], 0, 0, 2);
    save(shelves->each[0], 1, &chain);
    struct part_path path = row_file_path(".", part_of(1), chain.links[0]);
    for (uint64_t bit = 0; bit < 8 * chain.links[0].size_bytes; bit++) {
        flip(path.text, bit);
        assert_int_equal(load(shelves, 1), PART_DAMAGED);
        assert_contains(error.text, path.text);
        flip(path.text, bit);
    }
    path = part_path(".", part_of(1));
    uint64_t header_bytes = 0;
    int fd = open(path.text, O_RDONLY);
    assert_int_equal(read(fd, &header_bytes, sizeof header_bytes), sizeof header_bytes);
    close(fd);
    for (uint64_t bit = 0; bit < 8 * sizeof(struct row_link); bit++) {
        flip(path.text, 8 * (sizeof header_bytes + header_bytes) + bit);
        assert_int_equal(load(shelves, 1), PART_DAMAGED);
        assert_contains(error.text, "header_checksum");
        flip(path.text, 8 * (sizeof header_bytes + header_bytes) + bit);
    }
    assert_int_equal(load(shelves, 1), PART_GOOD);
    shelves_destroy(shelves);
}

static size_t count_row_files(void)
{
    glob_t found;
    size_t count = glob("*.rows", 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static void deletes_only_row_files_that_no_part_names(void **state UNUSED)
{
    struct shelves *shelves = new_shelves(1);
    struct row_chain chain = {0};
    take_step(shelves->each[0], 0, 0, 2);
    save(shelves->each[0], 1, &chain);
    struct row_chain again = chain;
    save(shelves->each[0], 2, &chain);
    save(shelves->each[0], 2, &again);
    assert_int_equal(count_row_files(), 2);
    save(shelves->each[0], 3, &(struct row_chain){0});
    /* As a crash leaves one, and as a shard that is about to write its part has one. */
    struct part_path orphan = row_file_path(".", part_of(0), (struct row_link){1, .id = 5});
    struct part_path early = row_file_path(".", part_of(0), (struct row_link){4, .id = 5});
    assert_int_equal(atomic_file_save(orphan.text, "", 0, &error), 0);
    assert_int_equal(atomic_file_save(early.text, "", 0, &error), 0);

    assert_int_equal(checkpoint_remove(".", part_of(1), &error), 0);
    assert_int_equal(count_row_files(), 4);
    assert_int_equal(load(shelves, 2), PART_GOOD);
    assert_int_equal(checkpoint_remove(".", part_of(2), &error), 0);
    assert_int_equal(count_row_files(), 2);
    assert_int_equal(load(shelves, 3), PART_GOOD);
    assert_int_equal(access(early.text, F_OK), 0);
    shelves_destroy(shelves);
}

struct sorted {
    int64_t keys[KEYS];
    float rows[KEYS][STORED_WIDTH];
};

static void check_sorted(struct sorter *sorter, uint32_t table, const float *newest)
{
    struct sorted expected, found;
    uint64_t count = 0, counted = 0;
    for (int64_t i = 0; i < KEYS; i++) {
        expected.keys[count] = (i - KEYS / 2) * (INT64_MAX / KEYS);
        expected.rows[count][0] = expected.rows[count][1] = newest[i];
        count += newest[i] > 0;
    }
    assert_int_equal(sorter_count(sorter, table, &counted, &error), 0);
    assert_int_equal(counted, count);
    struct atomic_file *file = atomic_file_open("out", &error);
    assert_int_equal(sorter_write_keys(sorter, table, file, &error), 0);
    assert_int_equal(sorter_write_rows(sorter, table, file, &error), 0);
    assert_int_equal(atomic_file_commit(file, &error), 0);
    int fd = open("out", O_RDONLY);
    assert_int_equal(read(fd, found.keys, count * sizeof *found.keys), count * sizeof *found.keys);
    assert_int_equal(read(fd, found.rows, sizeof found.rows), count * sizeof *found.rows);
    close(fd);
    assert_memory_equal(found.keys, expected.keys, count * sizeof *found.keys);
    assert_memory_equal(found.rows, expected.rows, count * sizeof *found.rows);
}

static void sorts_rows_and_keeps_the_newest_of_a_key(void **state UNUSED)
{
    struct tensors *tensors = stored_tables_create(part_of(0), &error);
    assert_non_null(tensors);
    for (size_t run_bytes = 1; run_bytes < MIB; run_bytes *= 17) {
        struct sorter *sorter = sorter_create(tensors->job.spec, "out", run_bytes, &error);
        float newest[STORED_TABLES][KEYS] = {{0}};
        uint64_t random = run_bytes;
        for (int turn = 1; turn <= 3000; turn++) {
            uint32_t table = random_next(&random) % 2 * LIMITED;
            int64_t i = (int64_t)(random_next(&random) % KEYS);
            struct {
                struct row_record head;
                float row[STORED_WIDTH];
            } record = {{.hash = key_hash((i - KEYS / 2) * (INT64_MAX / KEYS))},
                        {(float)turn, (float)turn}};
            newest[table][i] = (float)turn;
            struct row_block block = {table, 1, STORED_WIDTH, .records = &record};
            assert_int_equal(sorter_add(sorter, &block, &error), 0);
        }
        for (uint32_t table = 0; table < STORED_TABLES; table++)
            check_sorted(sorter, table, newest[table]);
        sorter_destroy(sorter);
    }
    tensors_destroy(tensors);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(a_chain_gives_back_the_shelf_on_any_lanes),
        scratch_test(notices_any_flipped_bit),
        scratch_test(deletes_only_row_files_that_no_part_names),
        scratch_test(sorts_rows_and_keeps_the_newest_of_a_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
