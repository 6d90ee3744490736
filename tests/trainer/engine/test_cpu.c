/* The operation cases on the CPU, in each of its ways of working. */
#include "tests/trainer/engine/op_cases.h"
#include "tests/trainer/engine/op_trial.h"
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

/* Many threads cut the work into ranges that are short, uneven or missing. */
static void random_convolutions(void **state)
{
    (void)state;
    uint64_t random = 1;
    for (int threads = 1; threads <= 25; threads *= 5) {
        struct op_case cases[25];
        char names[COUNT_OF(cases)][64];
        for (size_t i = 0; i < COUNT_OF(cases); i++)
            cases[i] = op_random_conv(&random, names[i], sizeof(names[i]));
        struct device_options options = {
            .precision = PRECISION_FP32, .deterministic = true, .threads = threads};
        assert_int_equal(
            op_cases_run_these(backend_cpu(), &options, cases, COUNT_OF(cases), stdout), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_thread),          cmocka_unit_test(three_threads),
        cmocka_unit_test(onednn_alone),        cmocka_unit_test(bf16),
        cmocka_unit_test(random_convolutions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
