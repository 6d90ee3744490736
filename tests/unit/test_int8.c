/* Floats as bytes with a scale for each block. */
#include <float.h>
#include <math.h>

#include "proto/base/util.h"
#include "proto/int8.h"
#include "tests/unit/testing.h"

enum {
    COUNT = 3 * INT8_BLOCK + 5
};

static float given[COUNT], back[COUNT], residual[COUNT];
static uint8_t bytes[COUNT * sizeof(float) + 1];

static void fill(float largest, uint64_t seed)
{
    for (size_t i = 0; i < COUNT; i++)
        given[i] = largest * ((float)(random_next(&seed) >> 40) / 0x1p23F - 1);
    given[0] = -largest;
}

static void writes_all_of_its_size_and_no_more(void **state UNUSED)
{
    for (size_t count = 0; count <= COUNT; count++) {
        size_t size = int8_size_bytes(count);
        assert_true(size % 4 == 0 && size <= count * sizeof(float));
        memset(bytes, 0xAA, sizeof bytes);
        int8_encode(bytes, (float[COUNT]){0}, NULL, count);
        assert_memory_equal(bytes, (uint8_t[sizeof bytes]){0}, size);
        assert_int_equal(bytes[size], 0xAA);
    }
}

static void errs_by_half_a_unit_at_any_magnitude(void **state UNUSED)
{
    for (int exponent = 0; exponent < 270; exponent++) {
        float largest = ldexpf(FLT_MAX, -exponent);
        fill(largest, (uint64_t)exponent);
        int8_encode(bytes, given, NULL, COUNT);
        int8_decode(back, bytes, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            assert_true(fabsf(back[i] - given[i]) <= fmaxf(largest / 251, FLT_MIN / 2));
    }
}

static void errors_do_not_add_up(void **state UNUSED)
{
    double owed[COUNT] = {0};
    memset(residual, 0, sizeof residual);
    for (int step = 0; step < 1000; step++) {
        fill(1, (uint64_t)step % 3);
        int8_encode(bytes, given, residual, COUNT);
        int8_decode(back, bytes, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            assert_true(fabs(owed[i] += given[i] - back[i]) < 1.0 / 245);
    }
}

static void a_block_that_is_not_finite_spoils_only_itself(void **state UNUSED)
{
    const float specials[] = {INFINITY, -INFINITY, NAN};
    for (size_t s = 0; s < COUNT_OF(specials); s++) {
        fill(1, s);
        given[INT8_BLOCK + 1] = specials[s];
        int8_encode(bytes, given, residual, COUNT);
        int8_decode(back, bytes, COUNT);
        assert_true(isnan(specials[s]) || back[INT8_BLOCK + 1] == specials[s]);
        for (size_t i = 0; i < COUNT; i++)
            assert_true(isfinite(residual[i]) && (i / INT8_BLOCK == 1) == !isfinite(back[i]));
    }
}

static void a_reader_of_the_changes_has_the_same_bits(void **state UNUSED)
{
    float shown[COUNT] = {0}, read[COUNT] = {0};
    for (int step = 0; step < 20; step++) {
        fill(3, (uint64_t)step / 5);
        int8_follow(bytes, shown, given, COUNT);
        int8_add(read, bytes, 1, COUNT);
        assert_memory_equal(read, shown, sizeof shown);
    }
    for (size_t i = 0; i < COUNT; i++)
        assert_true(fabsf(shown[i] - given[i]) < 1e-7F);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(writes_all_of_its_size_and_no_more),
        cmocka_unit_test(errs_by_half_a_unit_at_any_magnitude),
        cmocka_unit_test(errors_do_not_add_up),
        cmocka_unit_test(a_block_that_is_not_finite_spoils_only_itself),
        cmocka_unit_test(a_reader_of_the_changes_has_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
