/* Conversion to and from IEEE half precision. */
#include <stdbool.h>

#include "proto/base/half.h"
#include "proto/base/util.h"
#include "tests/unit/testing.h"

enum {
    SIGN = 0x8000,
    INFINITE = 0x7C00,
};

/* By the definition. INFINITE gives 65536, where rounding has it. */
static float magnitude_of(uint32_t half)
{
    int exponent = (int)(half >> 10), fraction = (int)(half & 0x3FF);
    return exponent ? ldexpf((float)(1024 + fraction), exponent - 25)
                    : ldexpf((float)fraction, -24);
}

static void every_half_widens_exactly_and_comes_back(void **state UNUSED)
{
    for (uint32_t half = 0; half <= UINT16_MAX; half++) {
        uint32_t magnitude = half & ~SIGN;
        float wide = half_to_float((uint16_t)half);
        assert_int_equal(signbit(wide) != 0, half >= SIGN);
        if (magnitude > INFINITE) {
            assert_true(isnan(wide));
            assert_true((half_from_float(wide) & ~SIGN) > INFINITE);
            continue;
        }
        assert_true(fabsf(wide) == (magnitude == INFINITE ? INFINITY : magnitude_of(magnitude)));
        assert_int_equal(half_from_float(wide), half);
    }
}

static void check_rounding(float value, uint32_t half)
{
    assert_int_equal(half_from_float(value), half);
    assert_int_equal(half_from_float(-value), half | SIGN);
}

static void rounds_to_the_nearer_neighbour_and_ties_to_even(void **state UNUSED)
{
    for (uint32_t half = 0; half < INFINITE; half++) {
        float low = magnitude_of(half), high = magnitude_of(half + 1), tie = (low + high) / 2;
        check_rounding(nextafterf(low, high), half);
        check_rounding(nextafterf(tie, low), half);
        check_rounding(tie, half + half % 2);
        check_rounding(nextafterf(tie, high), half + 1);
        check_rounding(nextafterf(high, low), half + 1);
    }
}

static void large_floats_become_infinite_and_no_nan_does(void **state UNUSED)
{
    for (int exponent = 16; exponent < 128; exponent++)
        check_rounding(ldexpf(1.75F, exponent), INFINITE);
    for (int bit = 0; bit < 23; bit++)
        assert_true(half_from_float(float_of_bits(0x7F800000 | 1U << bit)) > INFINITE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly_and_comes_back),
        cmocka_unit_test(rounds_to_the_nearer_neighbour_and_ties_to_even),
        cmocka_unit_test(large_floats_become_infinite_and_no_nan_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
