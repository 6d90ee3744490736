/* The public interface with its threads and sockets, against the embedded shard. */
#include <libworker.h>
#include <stdlib.h>

#include "proto/base/util.h"
#include "tests/unit/testing.h"

#define ELEMENTS 9000000 /* enough for full chunks, and a remainder */

static lw_worker *join(const char *servers, int transport)
{
    lw_options options = LW_OPTIONS_INIT;
    options.servers = servers;
    options.transport = transport;
    options.workers = 3;
    options.optimizer.learning_rate = 1;
    lw_worker *worker = lw_create(&options);
    assert_int_equal(lw_declare(worker, "x", LW_TRAINED, 1, (int64_t[]){ELEMENTS}, NULL), 0);
    assert_int_equal(lw_join(worker), LW_OK);
    return worker;
}

static void workers_on_both_transports_share_an_embedded_shard(void **state UNUSED)
{
    lw_worker *workers[3] = {join(NULL, LW_AUTO)};
    workers[1] = join(lw_embedded_address(workers[0]), LW_TCP);
    workers[2] = join(lw_embedded_address(workers[0]), LW_TCP);
    for (int step = 0; step < 3; step++) {
        for (int rank = 0; rank < 3; rank++) {
            lw_token token = LW_TOKEN_INIT;
            assert_int_equal(lw_next_step(workers[rank], &token), LW_OK);
            assert_int_equal(token.rank, rank);
            assert_int_equal(lw_pull(workers[rank], 0, NULL), LW_OK);
            assert_near(lw_value(workers[rank], 0)[ELEMENTS - 1], -2.0 * step, 0);
            lw_gradient(workers[rank], 0)[ELEMENTS - 1] = (float)rank + 1;
            assert_int_equal(lw_push(workers[rank], 0, lw_gradient(workers[rank], 0)), LW_OK);
        }
    }
    for (int rank = 2; rank >= 0; rank--) {
        assert_int_equal(lw_finish(workers[rank]), LW_OK);
        assert_near(lw_value(workers[rank], 0)[ELEMENTS - 1], -6, 0);
        lw_destroy(workers[rank]);
    }
}

static void wrong_arguments_get_a_sentence(void **state UNUSED)
{
    lw_worker *worker = lw_create(&(lw_options){0});
    assert_int_equal(lw_join(worker), LW_EINVAL);
    assert_contains(lw_error(worker), "LW_OPTIONS_INIT");
    lw_destroy(worker);

    worker = lw_create(NULL);
    assert_int_equal(lw_join(worker), LW_EINVAL);
    assert_contains(lw_error(worker), "must declare");
    assert_int_equal(lw_declare(worker, "x", LW_TRAINED, 1, (int64_t[]){-1}, NULL), LW_EINVAL);
    assert_int_equal(lw_declare(worker, "x", LW_TRAINED, 0, NULL, NULL), 0);
    assert_int_equal(lw_pull(worker, 0, NULL), LW_EORDER);
    assert_int_equal(lw_join(worker), LW_OK);
    assert_int_equal(lw_pull(worker, 1, NULL), LW_EINVAL);
    assert_int_equal(lw_next_step(worker, &(lw_token){0}), LW_EINVAL);
    assert_contains(lw_error(worker), "LW_TOKEN_INIT");
    lw_destroy(worker);
    assert_int_equal(lw_join(NULL), LW_EINVAL);
}

static void a_group_has_its_own_optimizer_with_its_defaults(void **state UNUSED)
{
    lw_worker *worker = lw_create(NULL);
    lw_optimizer adagrad = LW_OPTIMIZER_INIT;
    adagrad.kind = LW_ADAGRAD;
    assert_int_equal(lw_add_optimizer(worker, NULL), LW_EINVAL);
    assert_int_equal(lw_add_optimizer(worker, &adagrad), 1);
    assert_int_equal(lw_add_group(worker, 1e7, 0), 2);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(
            lw_declare(worker, (char[]){(char)('a' + i), 0}, LW_TRAINED, 0, NULL, NULL), i);
        assert_int_equal(lw_set_group(worker, i, i), LW_OK);
    }
    assert_int_equal(lw_set_optimizer(worker, 1, NULL), LW_EINVAL);
    assert_int_equal(lw_set_optimizer(worker, 3, &adagrad), LW_EINVAL);
    assert_int_equal(lw_join(worker), LW_OK);
    assert_int_equal(lw_next_step(worker, NULL), LW_OK);
    for (int i = 0; i < 3; i++)
        assert_int_equal(lw_push(worker, i, &(float){1e-10F}), LW_OK); /* Adagrad's epsilon */
    assert_int_equal(lw_finish(worker), LW_OK);
    assert_near(*lw_value(worker, 0), -1e-13, 1e-19);
    assert_near(*lw_value(worker, 1), -0.01 / 2, 1e-8);
    assert_near(*lw_value(worker, 2), -1e-3, 1e-9);
    lw_destroy(worker);
}

static void a_shorter_token_is_not_overrun(void **state UNUSED)
{
    lw_worker *worker = lw_create(NULL);
    assert_int_equal(lw_declare(worker, "x", LW_TRAINED, 0, NULL, NULL), 0);
    assert_int_equal(lw_join(worker), LW_OK);
    lw_token token = {.size = offsetof(lw_token, samples), .samples = -7};
    assert_int_equal(lw_next_step(worker, &token), LW_OK);
    assert_int_equal(token.world, 1);
    assert_int_equal(token.samples, -7);
    lw_destroy(worker);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_on_both_transports_share_an_embedded_shard),
        cmocka_unit_test(wrong_arguments_get_a_sentence),
        cmocka_unit_test(a_group_has_its_own_optimizer_with_its_defaults),
        cmocka_unit_test(a_shorter_token_is_not_overrun),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
