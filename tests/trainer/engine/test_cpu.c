/* The operation cases on the CPU, in each of its ways of working. */
#include "tests/trainer/engine/op_cases.h"
#include "tests/unit/testing.h"

static void run_cases(enum precision precision, bool plain, int threads)
{
    struct device_options options = {
        .precision = precision,
        .deterministic = true,
        .exact = true,
        .plain = plain,
        .threads = threads,
    };
    assert_int_equal(op_cases_run(backend_cpu(), &options, stdout), 0);
}

static void one_thread(void **state)
{
    (void)state;
    run_cases(PRECISION_FP32, false, 1);
}

static void three_threads(void **state)
{
    (void)state;
    run_cases(PRECISION_FP32, false, 3);
}

static void onednn_alone(void **state)
{
    (void)state;
    run_cases(PRECISION_FP32, true, 2);
}

/* Where the processor lacks bf16, convolutions are widened to fp32; all else is the same code. */
static void bf16(void **state)
{
    (void)state;
    run_cases(PRECISION_BF16, false, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_thread),
        cmocka_unit_test(three_threads),
        cmocka_unit_test(onednn_alone),
        cmocka_unit_test(bf16),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
