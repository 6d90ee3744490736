/* The safetensors reader on damaged files, and the writer on a disk that fills up. */
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "proto/base/safetensors.h"
#include "tests/unit/testing.h"

static struct error error;
static const float numbers[] = {1, -2, 3.5F, 4, 5, 6};
static const struct stored_tensor sample[] = {
    {"z \"quoted\" \xC3\xA9", DTYPE_F32, 2, {2, 3}, numbers},
    {"empty", DTYPE_F32, 2, {0, 5}, NULL},
    {"scalar", DTYPE_F32, 0, {0}, numbers + 2},
};

/* Parses a header and zeros from a block of exactly that size, so that ASan sees any overrun. */
static bool parses(const char *header, size_t data_bytes)
{
    uint64_t length = strlen(header);
    char *bytes = calloc(1, 8 + length + data_bytes);
    assert_non_null(bytes);
    mempcpy(mempcpy(bytes, &length, 8), header, length);
    struct safetensors *file = safetensors_parse(bytes, 8 + length + data_bytes, &error);
    bool valid = file != NULL;
    safetensors_close(file);
    free(bytes);
    return valid;
}

static size_t count_files(void)
{
    glob_t found = {0};
    glob("*", 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void reads_what_it_wrote(void **state UNUSED)
{
    const struct metadata metadata[] = {{"note", "two\nlines"}, {0}};
    assert_int_equal(safetensors_write("f", sample, COUNT_OF(sample), metadata, &error), 0);
    struct safetensors *file = safetensors_open("f", &error);
    assert_non_null(file);
    assert_int_equal(safetensors_count(file), COUNT_OF(sample));
    for (size_t i = 0; i < COUNT_OF(sample); i++) {
        const struct stored_tensor *tensor = safetensors_find(file, sample[i].name);
        assert_ptr_equal(tensor, safetensors_at(file, i));
        assert_int_equal(tensor->rank, sample[i].rank);
        assert_memory_equal(tensor->shape, sample[i].shape, sizeof tensor->shape);
        assert_memory_equal(tensor->data, sample[i].data, stored_tensor_bytes(tensor));
    }
    assert_int_equal((uintptr_t)safetensors_at(file, 0)->data % 8, 0);
    assert_null(safetensors_find(file, "__metadata__"));
    assert_string_equal(safetensors_metadata(file, "note"), "two\nlines");
    assert_null(safetensors_metadata(file, "other"));
    safetensors_close(file);
}

static void converts_each_float_type(void **state UNUSED)
{
    const uint16_t f16[] = {0x3C00, 0xC100, 0x0001, 0x7BFF},
                   bf16[] = {0x3F80, 0xC020, 0x3380, 0x4780};
    const double f64[] = {1, -2.5, 0x1p-24, 65504};
    const struct stored_tensor tensors[] = {{"a", DTYPE_F16, 1, {4}, f16},
                                            {"b", DTYPE_F64, 1, {4}, f64},
                                            {"c", DTYPE_BF16, 1, {3}, bf16}};
    float out[4];
    for (size_t t = 0; t < COUNT_OF(tensors); t++) {
        memset(out, 0, sizeof out);
        assert_int_equal(stored_tensor_to_floats(&tensors[t], out, &error), 0);
        for (int64_t i = 0; i < tensors[t].shape[0]; i++)
            assert_near(out[i], f64[i], 0);
    }
    const struct stored_tensor integers = {"steps", DTYPE_I64, 0, {0}, f64};
    assert_int_equal(stored_tensor_to_floats(&integers, out, &error), -1);
    assert_contains(error.text, "'steps' is I64");
}

#define ENTRY(name, type, shape, offsets)                                                          \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static void names_what_is_wrong_with_a_header(void **state UNUSED)
{
    static const char *const cases[][2] = {
        {"{" ENTRY("a", "F32", "[3]", "[0,12]") "}", "cut short"},
        {"{" ENTRY("a", "F32", "[1]", "[0,4]") "}", "4 stray bytes"},
        {"{" ENTRY("a", "F32", "[1]", "[4,8]") "}", "follows a gap"},
        {"{" ENTRY("a", "F32", "[2]", "[0,8]") "," ENTRY("b", "F32", "[1]", "[4,8]") "}",
         "'b' overlaps"},
        {"{" ENTRY("a", "F32", "[2]", "[0,8]") "," ENTRY("a", "F32", "[2]", "[0,8]") "}",
         "duplicate"},
        {"{" ENTRY("a", "F32", "[3]", "[0,8]") "}", "its shape needs 12"},
        {"{" ENTRY("a", "F32", "[-2,-1]", "[0,8]") "}", "negative"},
        {"{" ENTRY("a", "F32", "[4611686018427387906]", "[0,8]") "}", "too large"},
        {"{" ENTRY("a", "F32", "[2,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,8]") "}", "more than 16"},
        {"{" ENTRY("a", "F32", "[2]", "[8,0]") "}", "not a range"},
        {"{" ENTRY("a", "F32", "[2]", "[-8,0]") "}", "not a range"},
        {"{" ENTRY("a", "F24", "[2]", "[0,8]") "}", "'F24' is not supported"},
        {"{\"a\":1}", "lacks a dtype"},
        {"{\"__metadata__\":{\"k\":1}}", "'k' is not a string"},
        {"{\"a\"", "damaged"},
        {"[]", "not a safetensors file"},
    };
    assert_true(parses("{" ENTRY("a", "F32", "[2]", "[0,8]") "}  ", 8));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(parses(cases[i][0], 8));
        assert_contains(error.text, cases[i][1]);
    }
}

static void refuses_every_cut_and_other_files(void **state UNUSED)
{
    struct stat status;
    assert_int_equal(safetensors_write("f", sample, COUNT_OF(sample), NULL, &error), 0);
    assert_int_equal(stat("f", &status), 0);
    for (off_t size = status.st_size - 1; size >= 0; size--) {
        assert_int_equal(truncate("f", size), 0);
        assert_null(safetensors_open("f", &error));
        assert_contains(error.text, size > 8 ? "cut short" : "cannot read f: it is ");
    }
    assert_int_equal(atomic_file_save("f", "PK\3\4 and so on", 14, &error), 0);
    assert_null(safetensors_open("f", &error));
    assert_contains(error.text, "torch.save");
    assert_null(safetensors_open(".", &error));
    assert_contains(error.text, "a folder");
    assert_null(safetensors_open("absent", &error));
    assert_contains(error.text, "cannot read absent: No such file");
}

static void a_failed_write_leaves_only_the_old_file(void **state UNUSED)
{
    static float large[1 << 17];
    assert_int_equal(safetensors_write("f", sample, 1, NULL, &error), 0);
    struct rlimit before, tight;
    getrlimit(RLIMIT_FSIZE, &before);
    tight = (struct rlimit){1000, before.rlim_max};
    signal(SIGXFSZ, SIG_IGN);
    /* The first size fails only when the buffer is flushed. */
    for (int64_t count = 512; count <= (int64_t)COUNT_OF(large); count *= 256) {
        const struct stored_tensor tensor = {"large", DTYPE_F32, 1, {count}, large};
        setrlimit(RLIMIT_FSIZE, &tight);
        int result = safetensors_write("f", &tensor, 1, NULL, &error);
        setrlimit(RLIMIT_FSIZE, &before);
        assert_int_equal(result, -1);
        assert_contains(error.text, "/f: File too large");
    }
    const struct stored_tensor doubled[] = {sample[2], sample[2]};
    assert_int_equal(safetensors_write("f", doubled, 2, NULL, &error), -1);
    assert_contains(error.text, "'scalar' is taken");
    assert_int_equal(safetensors_write("no/f", sample, 1, NULL, &error), -1);
    assert_contains(error.text, "create its folder first");

    assert_int_equal(count_files(), 1);
    struct safetensors *file = safetensors_open("f", &error);
    assert_non_null(file);
    assert_string_equal(safetensors_at(file, 0)->name, sample[0].name);
    safetensors_close(file);
}

static void writes_through_links_and_pipes(void **state UNUSED)
{
    struct stat status;
    assert_int_equal(atomic_file_save("f", "old", 3, &error), 0);
    assert_int_equal(chmod("f", 0600) | symlink("f", "link"), 0);
    assert_int_equal(atomic_file_save("link", "newer", 5, &error), 0);
    assert_int_equal(stat("f", &status), 0);
    assert_int_equal(status.st_size, 5);
    assert_int_equal(status.st_mode & 0777, 0600);

    int ends[2];
    char path[32], text[8] = "";
    assert_int_equal(pipe(ends), 0);
    snprintf(path, sizeof path, "/dev/fd/%d", ends[1]);
    assert_int_equal(atomic_file_save(path, "piped", 5, &error), 0);
    assert_int_equal(read(ends[0], text, sizeof text), 5);
    close(ends[0]);
    close(ends[1]);
}

static void zeros_take_no_room_and_read_back(void **state UNUSED)
{
    static float zeros[1 << 20], almost[1 << 20], read[1 << 20];
    almost[COUNT_OF(almost) - 1] = 1;
    const struct stored_tensor tensors[] = {{"a", DTYPE_F32, 1, {COUNT_OF(almost)}, almost},
                                            {"b", DTYPE_F32, 1, {COUNT_OF(zeros)}, zeros}};
    assert_int_equal(safetensors_write("file", tensors, 2, NULL, &error), 0);
    struct stat status;
    assert_int_equal(stat("file", &status), 0);
    assert_true((size_t)status.st_blocks * 512 < sizeof almost + sizeof zeros);
    struct safetensors *file = safetensors_open("file", &error);
    assert_non_null(file);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        assert_int_equal(safetensors_read(file, safetensors_at(file, i), read, &error), 0);
        assert_memory_equal(read, tensors[i].data, sizeof read);
    }
    safetensors_close(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(reads_what_it_wrote),
        cmocka_unit_test(converts_each_float_type),
        cmocka_unit_test(names_what_is_wrong_with_a_header),
        scratch_test(refuses_every_cut_and_other_files),
        scratch_test(a_failed_write_leaves_only_the_old_file),
        scratch_test(writes_through_links_and_pipes),
        scratch_test(zeros_take_no_room_and_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
