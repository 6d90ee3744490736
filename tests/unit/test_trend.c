/* The rates and verdicts of psctl status --watch, from made-up reports a second apart. */
#include "psd/psctl/trend.h"
#include "tests/unit/testing.h"

#define WORKERS 4
#define SECOND_NS 1000000000

static struct scene {
    Pb__WorkerReport workers[WORKERS], *list[WORKERS];
    Pb__Point point;
    Pb__ShardReport report;
    struct terminal terminal;
    struct trend trend;
    json_t *status;
} scene;

static int begin(void **state UNUSED)
{
    scene = (struct scene){.point = PB__POINT__INIT, .report = PB__SHARD_REPORT__INIT};
    for (uint32_t i = 0; i < WORKERS; i++) {
        pb__worker_report__init(&scene.workers[i]);
        scene.workers[i].id = i + 1;
        scene.list[i] = &scene.workers[i];
    }
    scene.point.job = 1;
    scene.report.phase = PB__PHASE__READY;
    scene.report.point = &scene.point;
    scene.report.workers = scene.list;
    scene.report.n_workers = WORKERS;
    scene.report.value_bytes = 4;
    scene.terminal.report = &scene.report;
    return 0;
}

static int end(void **state UNUSED)
{
    trend_free(&scene.trend);
    json_decref(scene.status);
    return 0;
}

/* Each second has so many steps, and waits for each worker so many hundredths. A worker with a
 * negative number misses those steps. */
static void pass(int seconds, uint64_t steps, const int waits[WORKERS])
{
    for (int second = 0; second < seconds; second++) {
        scene.report.clock_ns += SECOND_NS;
        scene.point.step += steps;
        for (size_t i = 0; i < scene.report.n_workers; i++) {
            scene.workers[i].waited_ns += waits[i] > 0 ? (uint64_t)waits[i] * SECOND_NS / 100 : 0;
            scene.workers[i].steps += waits[i] < 0 ? 0 : steps;
            scene.workers[i].samples += 8 * steps;
        }
        json_decref(scene.status);
        scene.status = status_merge(
            &(struct console){.job = DEFAULT_JOB, .terminals = &scene.terminal, .shards.count = 1});
        trend_begin(scene.status);
        trend_add(&scene.trend, &scene.terminal, scene.status);
        trend_judge(scene.status);
    }
}

static void assert_stragglers(const char *expected)
{
    char text[32] = "";
    json_dumpb(json_object_get(scene.status, "stragglers"), text, sizeof text - 1,
               JSON_ENCODE_ANY | JSON_COMPACT);
    assert_string_equal(text, expected);
}

static void a_straggler_stands_out_from_the_usual_worker(void **state UNUSED)
{
    static const struct {
        int waits[WORKERS];
        const char *stragglers;
    } cases[] = {
        {{0, 0, 9, 0}, "[]"},      {{0, 0, 11, 0}, "[3]"},    {{20, 25, 35, 20}, "[]"},
        {{20, 20, 45, 20}, "[3]"}, {{1, 60, 1, 55}, "[2,4]"}, {{0, 40, 40, 40}, "[]"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pass(11, 5, cases[i].waits);
        assert_stragglers(cases[i].stragglers);
    }
    assert_near(real_at(scene.status, "steps_per_second"), 5, 1e-9);
    assert_near(real_at(status_worker(scene.status, 2), "samples_per_second"), 40, 1e-9);
    assert_near(real_at(status_worker(scene.status, 2), "waited_for_share"), 0.4, 1e-9);
}

static void backups_that_miss_steps_do_not_set_the_measure(void **state UNUSED)
{
    scene.report.aggregate = 2;
    pass(11, 5, (int[]){15, 15, -1, -1});
    assert_stragglers("[]");
    assert_true(true_at(status_worker(scene.status, 3), "left_behind"));
    assert_false(true_at(status_worker(scene.status, 2), "left_behind"));
}

static void the_last_of_a_long_step_is_no_straggler(void **state UNUSED)
{
    for (int step = 0; step < 8; step++) {
        pass(1, 1, (int[WORKERS]){0});
        pass(56, 0, (int[WORKERS]){0});
        pass(3, 0, (int[]){0, 100, 0, 0});
        assert_stragglers("[]");
    }
    assert_near(real_at(scene.status, "steps_per_second"), 1.0 / 60, 0.003);
    pass(60, 0, (int[]){0, 100, 0, 0});
    assert_stragglers("[2]");
}

static void a_newcomer_is_judged_by_its_own_time(void **state UNUSED)
{
    scene.report.n_workers = 3;
    pass(11, 5, (int[WORKERS]){0});
    scene.report.n_workers = 4;
    pass(3, 5, (int[]){0, 0, 0, 20});
    assert_stragglers("[]");
    pass(1, 5, (int[]){0, 0, 0, 20});
    assert_stragglers("[4]");
}

static void a_recovery_starts_the_rates_again(void **state UNUSED)
{
    pass(11, 5, (int[]){0, 90, 0, 0});
    scene.point.generation++;
    scene.point.step = 10;
    pass(1, 5, (int[WORKERS]){0});
    assert_stragglers("null");
    assert_false(known_at(scene.status, "steps_per_second"));
    pass(3, 5, (int[WORKERS]){0});
    assert_stragglers("[]");
}

#define scene_test(test) cmocka_unit_test_setup_teardown(test, begin, end)

int main(void)
{
    const struct CMUnitTest tests[] = {
        scene_test(a_straggler_stands_out_from_the_usual_worker),
        scene_test(backups_that_miss_steps_do_not_set_the_measure),
        scene_test(the_last_of_a_long_step_is_no_straggler),
        scene_test(a_newcomer_is_judged_by_its_own_time),
        scene_test(a_recovery_starts_the_rates_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
