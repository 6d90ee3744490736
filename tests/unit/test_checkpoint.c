/* Checkpoint files: writing, finding, damage to any bit, and exporting. */
#include <fcntl.h>
#include <sys/stat.h>

#include "proto/job_name.h"
#include "psd/store/export.h"
#include "psd/store/folder.h"
#include "tests/unit/testing.h"

#define JOB 0xABCDEF0123456789

static struct error error;
static char logged[4096];

static void keep_line(void *context UNUSED, int level UNUSED, const char *line)
{
    snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", line);
}

static const struct log keeper = {keep_line, NULL, LOG_INFO};

static struct part part_of(uint64_t step, uint32_t index, uint32_t count)
{
    return part_at((struct point){JOB, 2, step, 64 * step}, index, count);
}

static float value_at(uint64_t step, unsigned array, uint32_t variable, uint64_t element)
{
    return (float)(1000000 * (uint64_t)variable + 100000 * (uint64_t)array + 2 * element + step);
}

/* An Adam job with a weight of `rows` x 3, an empty variable and a scalar. */
static struct tensors *tensors_of(struct part part, uint64_t rows)
{
    uint64_t shapes[][2] = {{rows, 3}, {0, 2}, {0}};
    char *names[] = {"weight", "empty", "scale"};
    Pb__Variable variables[3], *pointers[3];
    for (size_t i = 0; i < 3; i++) {
        variables[i] = (Pb__Variable)PB__VARIABLE__INIT;
        variables[i].name = names[i];
        variables[i].n_shape = i < 2 ? 2 : 0;
        variables[i].shape = shapes[i];
        pointers[i] = &variables[i];
    }
    Pb__Optimizer optimizer = PB__OPTIMIZER__INIT;
    optimizer.kind = OPTIMIZER_ADAM;
    optimizer.n_weight_decays = 1;
    optimizer.weight_decays = &(double){0};
    Pb__Job spec = PB__JOB__INIT;
    spec.n_variables = 3;
    spec.variables = pointers;
    spec.n_optimizers = 1;
    spec.optimizers = (Pb__Optimizer *[]){&optimizer};
    uint8_t packed[256];
    struct tensors *tensors =
        tensors_create(part, packed, pb__job__pack(&spec, packed), GIB, &error);
    assert_non_null(tensors);

    for (uint32_t i = 0; i < tensors->chunk_count; i++) {
        const struct chunk *chunk = &tensors->layout.chunks[tensors->numbers[i]];
        uint64_t first = chunk->offset - tensors->layout.variables[chunk->variable].offset;
        tensors->updates[i] = part.point.step + i;
        for (unsigned a = 0; a < tensors->array_count; a++) {
            for (uint32_t e = 0; e < chunk->count; e++)
                tensors_chunk(tensors, chunk, a)[e] =
                    value_at(part.point.step, a, chunk->variable, first + e);
        }
    }
    return tensors;
}

static void write_part(const char *folder, struct part part, uint64_t rows)
{
    struct tensors *tensors = tensors_of(part, rows);
    assert_int_equal(checkpoint_prepare(folder, &error), 0);
    assert_int_equal(checkpoint_write(folder, tensors, NULL, &error), 0);
    tensors_destroy(tensors);
}

static void flip(const char *folder, struct part part, off_t bit)
{
    struct part_path path = part_path(folder, part);
    int fd = open(path.text, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(fd, &byte, 1, bit / 8), 1);
    byte ^= 1U << (bit % 8);
    assert_int_equal(pwrite(fd, &byte, 1, bit / 8), 1);
    close(fd);
}

static void count_part(void *context, const char *name UNUSED, struct part part,
                       const void *job UNUSED, size_t job_size)
{
    assert_int_equal(part.point.position, 64 * part.point.step);
    assert_true(part.point.job == JOB && job_size > 0);
    ++*(int *)context;
}

static int scan(const char *folder)
{
    int count = 0;
    logged[0] = '\0';
    return checkpoint_scan(folder, &(struct scan){&keeper, count_part, .context = &count}, &error) <
                   0
               ? -1
               : count;
}

static void reads_back_all_that_was_written(void **state UNUSED)
{
    /* The last of 9 shards holds nothing. */
    for (uint32_t index = 0; index < 9; index += 4) {
        struct part part = part_of(7, index, 9);
        write_part("a/b/", part, 7000);
        struct tensors *written = tensors_of(part, 7000);
        part.point.position = 0;
        struct tensors *read = NULL;
        assert_int_equal(checkpoint_read("a/b", part, GIB, &read, &error), PART_GOOD);
        assert_non_null(read);
        assert_memory_equal(&read->part, &written->part, sizeof part);
        assert_memory_equal(read->updates, written->updates, read->chunk_count * sizeof(uint64_t));
        for (unsigned a = 0; a < 3; a++)
            assert_memory_equal(read->arrays[a], written->arrays[a],
                                read->elements * sizeof(float));
        tensors_destroy(written);
        tensors_destroy(read);
    }
    assert_int_equal(scan("a/b"), 3);
    struct tensors *none = NULL;
    assert_int_equal(checkpoint_read("a/b", part_of(7, 0, 9), 100, &none, &error), PART_UNREADABLE);
    assert_contains(error.text, "--max-memory");
}

static void notices_any_flipped_bit(void **state UNUSED)
{
    struct part part = part_of(7, 0, 1);
    write_part(".", part, 2);
    struct part_path path = part_path(".", part);
    struct stat status;
    assert_int_equal(stat(path.text, &status), 0);
    for (off_t bit = 0; bit < 8 * status.st_size; bit++) {
        flip(".", part, bit);
        struct tensors *none = NULL;
        assert_int_equal(checkpoint_read(".", part, GIB, &none, &error), PART_DAMAGED);
        assert_contains(error.text, path.text);
        int found = scan(".");
        assert_true(found == 1 || (found == 0 && strstr(logged, path.text)));
        flip(".", part, bit);
    }
    assert_int_equal(truncate(path.text, status.st_size - 1), 0);
    assert_int_equal(scan("."), 0);
    assert_contains(logged, "cut short");
}

static void refuses_a_later_format_and_skips_a_renamed_file(void **state UNUSED)
{
    struct part_path old = part_path(".", part_of(7, 0, 1)), new = part_path(".", part_of(8, 0, 1));
    write_part(".", part_of(7, 0, 1), 2);
    assert_int_equal(rename(old.text, new.text), 0);
    assert_int_equal(scan("."), 0);
    assert_contains(logged, "renamed");

    const struct metadata later[] = {{"psd_checkpoint", "5"}, {0}};
    assert_int_equal(safetensors_write(new.text, NULL, 0, later, &error), 0);
    assert_int_equal(scan("."), -1);
    assert_contains(error.text, "format 5, and this psd reads up to 4; use a newer psd");
}

static void touches_only_its_own_files(void **state UNUSED)
{
    struct part_path zero = part_path(".", part_of(7, 0, 2)),
                     one = part_path(".", part_of(7, 1, 2));
    struct atomic_file *left[] = {atomic_file_open(zero.text, &error),
                                  atomic_file_open(one.text, &error)};
    assert_int_equal(atomic_file_save("step-1.tmp", "", 0, &error), 0);
    assert_int_equal(scan("."), 0);
    assert_string_equal(logged, "");
    checkpoint_clear(".", part_of(8, 0, 2));
    assert_int_equal(atomic_file_commit(left[0], &error), -1);
    assert_int_equal(atomic_file_commit(left[1], &error), 0);
    assert_int_equal(access("step-1.tmp", F_OK), 0);

    write_part(".", part_of(7, 0, 2), 2);
    for (int repeat = 0; repeat < 2; repeat++) {
        assert_int_equal(checkpoint_remove(".", part_of(7, 1, 2), &error), 0);
        assert_int_equal(checkpoint_set_aside(".", DEFAULT_JOB, part_of(7, 0, 2), &error), 0);
    }
    assert_int_equal(scan("."), 0);
    assert_string_equal(logged, "");
    assert_int_equal(scan("job-abcdef0123456789"), 1);

    assert_int_equal(checkpoint_prepare("step-1.tmp/below", &error), -1);
    assert_string_equal(error.text, "cannot make the folder step-1.tmp: Not a directory");
}

static void assert_exports(const char *const *folders, size_t count, uint64_t step)
{
    struct point point;
    logged[0] = '\0';
    assert_int_equal(checkpoint_export_folders("out", folders, count, DEFAULT_JOB, EXPORT_NEWEST,
                                               &keeper, &point, &error),
                     0);
    assert_int_equal(point.step, step);
    struct safetensors *file = safetensors_open("out", &error);
    assert_non_null(file);
    const struct stored_tensor *weight = safetensors_find(file, "weight");
    const struct stored_tensor *scale = safetensors_find(file, "scale");
    assert_true(weight && scale && safetensors_find(file, "empty"));
    assert_true(weight->rank == 2 && weight->shape[0] == 7000 && scale->rank == 0);
    for (uint64_t i = 0; i < stored_tensor_count(weight); i++)
        assert_near(((const float *)weight->data)[i], value_at(step, 0, 0, i), 0);
    assert_near(*(const float *)scale->data, value_at(step, 0, 2, 0), 0);
    safetensors_close(file);
}

static void exports_the_newest_that_is_whole(void **state UNUSED)
{
    const char *folders[] = {"a", "b", "copy"};
    for (uint64_t step = 1; step <= 2; step++) {
        for (uint32_t index = 0; index < 3; index++)
            write_part(folders[index % 2], part_of(step, index, 3), 7000);
    }
    write_part("a", part_of(3, 0, 3), 7000);
    assert_exports(folders, 2, 2);
    assert_contains(logged, "step 3: the file of shard 1 of 3 is missing");
    flip("b", part_of(2, 1, 3), 80000);
    assert_exports(folders, 2, 1);
    assert_contains(logged, "b/step-000000002.shard-1-of-3");
    write_part("copy", part_of(2, 1, 3), 7000);
    assert_exports(folders, 3, 2);

    struct point point;
    assert_int_equal(checkpoint_export_folders("out", folders, 1, DEFAULT_JOB, EXPORT_NEWEST,
                                               &keeper, &point, &error),
                     -1);
    assert_contains(error.text, "no checkpoint is whole");
    write_part("b", part_at((struct point){.job = 1}, 0, 1), 2);
    assert_int_equal(checkpoint_export_folders("out", folders, 2, DEFAULT_JOB, EXPORT_NEWEST,
                                               &keeper, &point, &error),
                     -1);
    assert_contains(error.text, "b holds job 0000000000000001");
}

static void write_upload(struct part part, uint64_t upload)
{
    Pb__Variable variables[] = {PB__VARIABLE__INIT, PB__VARIABLE__INIT};
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        variables[i].name = i ? REST_NAME : "scale";
        variables[i].kind = VARIABLE_HELD;
        variables[i].stored = true;
    }
    Pb__Optimizer optimizer = PB__OPTIMIZER__INIT;
    optimizer.n_weight_decays = 1;
    optimizer.weight_decays = &(double){0};
    Pb__Job spec = PB__JOB__INIT;
    spec.n_variables = COUNT_OF(variables);
    spec.variables = (Pb__Variable *[]){&variables[0], &variables[1]};
    spec.n_optimizers = 1;
    spec.optimizers = (Pb__Optimizer *[]){&optimizer};
    spec.upload = upload;
    uint8_t packed[256];
    struct tensors *tensors =
        tensors_create(part, packed, pb__job__pack(&spec, packed), GIB, &error);
    assert_non_null(tensors);
    assert_int_equal(checkpoint_write(".", tensors, NULL, &error), 0);
    tensors_destroy(tensors);
}

static void skips_a_step_whose_files_are_of_two_uploads(void **state UNUSED)
{
    for (uint32_t index = 0; index < 2; index++) {
        write_upload(part_of(1, index, 2), 7);
        write_upload(part_of(2, index, 2), 8 + index);
    }
    struct point point;
    logged[0] = '\0';
    assert_int_equal(checkpoint_export_folders("out", (const char *[]){"."}, 1, DEFAULT_JOB,
                                               EXPORT_NEWEST, &keeper, &point, &error),
                     0);
    assert_int_equal(point.step, 1);
    assert_contains(logged, "step 2: its files are of different uploads");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(reads_back_all_that_was_written),
        scratch_test(notices_any_flipped_bit),
        scratch_test(refuses_a_later_format_and_skips_a_renamed_file),
        scratch_test(touches_only_its_own_files),
        scratch_test(exports_the_newest_that_is_whole),
        scratch_test(skips_a_step_whose_files_are_of_two_uploads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
