/* Conversion to and from bfloat16. */
#include <stdbool.h>

#include "proto/base/bf16.h"
#include "proto/base/util.h"
#include "tests/unit/testing.h"

enum {
    ALL = 65536
};

/* Every bf16, with lower halves on both sides of the tie and on it. */
static void rounds_to_the_nearer_neighbour(void **state UNUSED)
{
    static const uint32_t lower_halves[] = {0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF};
    static float wide[ALL], back[ALL];
    static uint16_t narrow[ALL];
    for (size_t l = 0; l < COUNT_OF(lower_halves); l++) {
        uint32_t lower = lower_halves[l];
        for (uint32_t upper = 0; upper < ALL; upper++)
            memcpy(&wide[upper], &(uint32_t){upper << 16 | lower}, sizeof(float));
        bf16_narrow(narrow, wide, ALL);
        bf16_widen(back, narrow, ALL);
        for (uint32_t upper = 0; upper < ALL; upper++) {
            uint16_t alone; /* without its neighbours to choose the careful path for it */
            bf16_narrow(&alone, &wide[upper], 1);
            assert_int_equal(alone, narrow[upper]);
            assert_int_equal(isnan(back[upper]), isnan(wide[upper]));
            assert_int_equal(isinf(back[upper]), isinf(wide[upper]));
            if (!isfinite(wide[upper]))
                continue;
            bool up = lower > 0x8000 || (lower == 0x8000 && upper % 2 == 1);
            bool largest = (upper & 0x7FFF) == 0x7F7F;
            assert_int_equal(narrow[upper], upper + (up && !largest));
            assert_true(lower != 0 || back[upper] == wide[upper]);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(rounds_to_the_nearer_neighbour)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
