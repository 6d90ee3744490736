/* The closing sentence, in the cases that tests/e2e/test_bound.py cannot plant reliably. */
#include "proto/base/util.h"
#include "tests/unit/testing.h"
#include "trainer/report/bound.h"

static const struct setting remote = {.over_tcp = true};

static void short_waits_are_not_blamed(UNUSED void **state)
{
    struct time_spent spent = {.seconds = 10, .input_seconds = 1.5, .exchange_seconds = 1.9};
    assert_string_equal(bound_find(&spent, &remote).sentence,
                        "bounded by compute: this worker computed for 66% of the time; try more "
                        "GPUs or more workers.");
    spent.input_seconds = 2.1;
    assert_string_equal(bound_find(&spent, &remote).cause, "input");
}

static void a_busy_shard_is_told_from_a_slow_link(UNUSED void **state)
{
    struct time_spent spent = {
        .seconds = 10,
        .exchange_seconds = 6,
        .shard_cpu_seconds = 2,
        .shard = 3,
        .bytes_sent = 1250000000,
        .bytes_received = 2500000,
    };
    struct bound bound = bound_find(&spent, &(struct setting){.over_tcp = true, .int8_wire = true});
    assert_string_equal(bound.cause, "link");
    assert_contains(bound.sentence, "60% of the time, with 1000 Mbit/s out and 2.0 in; try a larg");
    spent.shard_cpu_seconds = 5.5;
    bound = bound_find(&spent, &remote);
    assert_string_equal(bound.cause, "shards");
    assert_contains(bound.sentence, "on shard 3, ran for 55%; give psd more --threads");
    spent.shard_cpu_seconds = 0.5;
    assert_contains(bound_find(&spent, &(struct setting){0}).sentence, "ran for 5%; it lacked a");
}

static void assert_limit(const struct time_spent *spent, const struct setting *setting,
                         const char *limit, const char *end)
{
    struct bound bound = bound_find(spent, setting);
    assert_string_equal(bound.cause, "link");
    assert_string_equal(bound.limit, limit);
    assert_contains(bound.sentence, end);
}

static void a_link_has_one_limit_and_one_remedy(UNUSED void **state)
{
    struct time_spent spent = {.seconds = 10, .exchange_seconds = 6, .steps = 100, .io_threads = 2};
    struct setting setting = {
        .over_tcp = true, .fp32_wire = true, .cores = 8, .workers = 8, .shards = 2};
    spent.round_trip_seconds = 0.025;
    spent.io_cpu_seconds = 5;
    assert_limit(&spent, &setting, "rate", " in; try --wire int8.");
    setting.shards = 1;
    assert_limit(&spent, &setting, "rate", "; try more shards on hosts of their own, up to 8.");
    spent.round_trip_seconds = 0.035;
    assert_limit(&spent, &setting, "delay", "a round trip of 35 ms; try a larger --batch-size");
    spent.io_cpu_seconds = 6;
    spent.connections = 16;
    assert_limit(&spent, &setting, "cpu", "thread ran for 60%; set PSD_IO_THREADS=8.");
    spent.connections = setting.cores = 96;
    assert_limit(&spent, &setting, "cpu", "set PSD_IO_THREADS=64.");
    setting.cores = 8;
    spent.connections = 2;
    assert_limit(&spent, &setting, "cpu", "; give psd more --threads");
    setting.cores = 2;
    assert_limit(&spent, &setting, "cpu", "; try --wire bf16.");
    spent.shard_cpu_seconds = 7;
    assert_string_equal(bound_find(&spent, &setting).cause, "shards");
    assert_null(bound_find(&spent, &setting).limit);
}

static void workers_that_take_turns_share_the_blame(UNUSED void **state)
{
    struct time_spent spent = {
        .seconds = 10,
        .exchange_seconds = 4,
        .for_others_seconds = 5,
        .for_worker_seconds = 1,
        .worker = 7,
        .worker_name = "\033[2J%s\n\xff",
    };
    struct bound bound = bound_find(&spent, &remote);
    assert_contains(bound.sentence, "by other workers in turn: this worker waited for them for 40% "
                                    "of the time, most of all for worker 7 (?[2J%s?\?); use");
    assert_int_equal(bound.worker, 7);
}

/* TCP shares a full link unevenly, so one of two equal workers may trail by half a step. */
static void trailing_on_a_shared_link_is_no_fault(UNUSED void **state)
{
    struct time_spent spent = {.seconds = 10, .exchange_seconds = 9.5, .worker = 2};
    spent.for_last_seconds = spent.for_worker_seconds = spent.for_links_seconds = 6;
    assert_string_equal(bound_find(&spent, &remote).cause, "link");
    spent.for_last_seconds = spent.for_worker_seconds = spent.for_links_seconds = 9;
    assert_string_equal(bound_find(&spent, &remote).cause, "worker");
}

static void evaluation_is_named_where_it_takes_the_time(UNUSED void **state)
{
    struct time_spent spent = {.seconds = 10, .chore_seconds = 7, .by_others_seconds = 7};
    assert_contains(bound_find(&spent, &remote).sentence,
                    "with 70% in evaluating and saving; raise --eval-every");
}

static void a_suggested_command_names_the_job(UNUSED void **state)
{
    struct time_spent spent = {.seconds = 10, .exchange_seconds = 9, .stall_seconds = 9};
    struct setting named = {.job_flag = {" --job=gan"}};
    assert_contains(bound_find(&spent, &named).sentence, "psctl status --job=gan says");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(short_waits_are_not_blamed),
        cmocka_unit_test(a_busy_shard_is_told_from_a_slow_link),
        cmocka_unit_test(a_link_has_one_limit_and_one_remedy),
        cmocka_unit_test(workers_that_take_turns_share_the_blame),
        cmocka_unit_test(trailing_on_a_shared_link_is_no_fault),
        cmocka_unit_test(evaluation_is_named_where_it_takes_the_time),
        cmocka_unit_test(a_suggested_command_names_the_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
