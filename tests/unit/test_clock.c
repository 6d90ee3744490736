/* Reading another host's clock from round trips. */
#include "libworker/trace/clock.h"
#include "proto/base/util.h"
#include "tests/unit/testing.h"

#define US ((int64_t)1000)
#define MS (1000 * US)
#define SECOND (1000 * MS)

/* Ten days ahead, and fast by 30 in a million. */
static int64_t far_ns(int64_t local_ns)
{
    return local_ns + 864000 * SECOND + local_ns / 1000000 * 30;
}

static void trip(struct far_clock *clock, int64_t at_ns, int64_t out_ns, int64_t back_ns)
{
    far_clock_note(clock, at_ns, far_ns(at_ns + out_ns), at_ns + out_ns + back_ns);
}

static double error_ns(const struct far_clock *clock, int64_t local_ns)
{
    return (double)(far_clock_at(clock, local_ns) - far_ns(local_ns));
}

static void the_quickest_trip_counts(UNUSED void **state)
{
    struct far_clock clock = {0};
    assert_int_equal(far_clock_at(&clock, 5), 5);
    trip(&clock, SECOND, 8 * MS, 100 * US);
    assert_near(error_ns(&clock, SECOND), 3950 * US, US);
    assert_int_equal(far_clock_latest(&clock).error_ns, 4050 * US);
    trip(&clock, SECOND + 10 * MS, 100 * US, 100 * US);
    trip(&clock, SECOND + 20 * MS, 100 * US, 9 * MS);
    assert_near(error_ns(&clock, SECOND + 30 * MS), 0, US);
}

/* In these twenty minutes the clocks part by 36 ms. Most trips queue behind gradients. */
static void drift_is_followed(UNUSED void **state)
{
    struct far_clock clock = {0};
    uint64_t seed = 1;
    const int64_t end_ns = 1200 * SECOND;
    for (int64_t at_ns = 0; at_ns < end_ns; at_ns += 100 * MS) {
        int64_t queue_ns = random_next(&seed) % 10 ? (int64_t)(random_next(&seed) % 10000000) : 0;
        trip(&clock, at_ns, 50 * US + queue_ns, 50 * US);
    }
    assert_int_equal(clock.count, CLOCK_ANCHORS);
    for (int64_t at_ns = 0; at_ns < end_ns; at_ns += 7 * MS) {
        assert_near(error_ns(&clock, at_ns), 0, 200 * US);
        assert_true(far_clock_at(&clock, at_ns) <= far_clock_at(&clock, at_ns + US));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_quickest_trip_counts),
        cmocka_unit_test(drift_is_followed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
