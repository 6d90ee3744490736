/* The token queue: what each token says, and who has to wait for one. */
#include "proto/base/util.h"
#include "psd/job/queue.h"
#include "tests/unit/testing.h"

static Pb__Job spec;
static struct queue queue;
static struct worker {
    struct member member;
    Pb__Token token;
    bool has_token, is_done;
} workers[4];

static void on_opening(void *context UNUSED)
{
}

static void on_token(void *context UNUSED, struct member *member, const Pb__Token *token)
{
    struct worker *worker = CONTAINER_OF(member, struct worker, member);
    assert_false(worker->has_token);
    worker->token = *token;
    worker->has_token = true;
}

static void on_last(void *context UNUSED, struct member *member)
{
    CONTAINER_OF(member, struct worker, member)->is_done = true;
}

static void add(uint32_t index, uint64_t samples)
{
    workers[index] = (struct worker){.member = {.id = index + 1, .samples = samples}};
    queue_add(&queue, &workers[index].member, 0);
}

/* Worker i has a batch of 10 (i + 1). */
static void start(Pb__Job job, uint32_t count)
{
    static const struct queue_hooks hooks = {on_opening, on_token, on_last};
    spec = job;
    queue_init(&queue, &spec, 0, 0, &hooks, NULL);
    for (uint32_t i = 0; i < count; i++)
        add(i, 10 * (i + 1));
}

static bool ask(uint32_t index)
{
    workers[index].has_token = false;
    queue_ask(&queue, &workers[index].member, false, 0);
    return workers[index].has_token;
}

#define assert_token(index, step_, first, count)                                                   \
    do {                                                                                           \
        assert_true(workers[index].has_token);                                                     \
        assert_int_equal(workers[index].token.step, step_);                                        \
        assert_int_equal(workers[index].token.first_sample, first);                                \
        assert_int_equal(workers[index].token.samples, count);                                     \
    } while (0)

static void a_token_names_its_slice_and_forecasts_the_next(void **state UNUSED)
{
    start((Pb__Job){.steps = 2}, 2);
    ask(1);
    assert_token(1, 0, 10, 20);
    const Pb__Token *token = &workers[1].token;
    assert_true(token->rank == 1 && token->world == 2 && token->step_samples == 30);
    assert_true(token->next_first_sample == 40 && token->next_samples == 20 && token->stride == 30);
    ask(0);
    assert_token(0, 0, 0, 10);
    ask(1);
    assert_token(1, 1, 40, 20);
    assert_true(token->position == 30 && token->end_position == 60 && token->next_samples == 0);
}

static void the_last_step_is_short_and_nothing_follows(void **state UNUSED)
{
    start((Pb__Job){.total_samples = 45}, 2);
    ask(0), ask(1), ask(0), ask(1);
    assert_token(0, 1, 30, 10);
    assert_token(1, 1, 40, 5);
    assert_false(ask(0) || ask(1));
    assert_true(workers[0].is_done && workers[1].is_done);
}

static void a_newcomer_waits_for_the_next_roster(void **state UNUSED)
{
    start((Pb__Job){0}, 1);
    ask(0);
    add(1, 5);
    assert_false(ask(1));
    ask(0);
    assert_token(1, 1, 20, 5);
    assert_int_equal(workers[0].token.world, 2);
    assert_int_equal(queue.roster_version, 2);
}

static void a_quorum_holds_the_first_step_while_its_patience_lasts(void **state UNUSED)
{
    start((Pb__Job){0}, 2);
    workers[0].member.quorum = 3;
    workers[0].member.quorum_until_ms = 500;
    assert_false(ask(0) || ask(1));
    assert_int_equal(queue_missing(&queue, 499), 1);
    queue_advance(&queue, 499);
    assert_false(workers[1].has_token);
    queue_advance(&queue, 500);
    assert_token(1, 0, 10, 20);
}

static void an_unused_slice_is_given_out_again_even_in_the_last_step(void **state UNUSED)
{
    start((Pb__Job){.total_samples = 30}, 2);
    ask(0), ask(1);
    assert_false(ask(1) || workers[1].is_done);
    queue_remove(&queue, &workers[0].member, 0, 0);
    assert_token(1, 1, 0, 10);
}

static void the_slice_of_a_dead_holder_is_never_given_out_again(void **state UNUSED)
{
    start((Pb__Job){0}, 2);
    ask(0), ask(1);
    queue_remove(&queue, &workers[0].member, NO_STEP, 0);
    ask(1);
    assert_token(1, 1, 30, 20);
}

static void a_step_that_nobody_used_never_happened(void **state UNUSED)
{
    start((Pb__Job){0}, 2);
    ask(0), ask(1), ask(0), ask(1);
    queue_remove(&queue, &workers[0].member, 1, 0);
    queue_remove(&queue, &workers[1].member, 1, 0);
    assert_int_equal(queue.next_step, 1);
    assert_int_equal(queue.position, 30);
}

static void a_backup_worker_skips_to_the_newest_step(void **state UNUSED)
{
    start((Pb__Job){.aggregate = 1, .steps = 4}, 2);
    ask(1), ask(0), ask(0), ask(0), ask(0), ask(1);
    assert_token(1, 3, 100, 20);
    ask(0);
    assert_true(workers[0].is_done);
}

static void mark_member(struct member *member, void *ids)
{
    *(unsigned *)ids |= 1U << member->id;
}

static void max_staleness_holds_the_fastest(void **state UNUSED)
{
    start((Pb__Job){.async = true, .max_staleness = 2}, 2);
    assert_true(ask(1) && ask(0) && ask(0));
    assert_false(ask(0));
    unsigned awaited = 0;
    queue_visit_awaited(&queue, mark_member, &awaited);
    assert_int_equal(awaited, 1U << workers[1].member.id);
    assert_true(ask(1));
    assert_true(workers[0].has_token && workers[0].token.held);
}

static void an_async_forecast_is_a_reservation(void **state UNUSED)
{
    start((Pb__Job){.async = true}, 2);
    ask(0);
    uint64_t forecast = workers[0].token.next_first_sample;
    ask(1), ask(1), ask(0);
    assert_token(0, 1, forecast, 10);
}

static void an_async_job_ends_when_every_push_is_applied(void **state UNUSED)
{
    start((Pb__Job){.async = true, .steps = 2}, 2);
    assert_true(ask(0) && ask(1));
    assert_false(ask(0) || ask(1));
    queue_ask(&queue, &workers[0].member, true, 0);
    assert_false(workers[0].is_done);
    queue_ask(&queue, &workers[1].member, true, 0);
    assert_true(workers[0].is_done && workers[1].is_done);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_names_its_slice_and_forecasts_the_next),
        cmocka_unit_test(the_last_step_is_short_and_nothing_follows),
        cmocka_unit_test(a_newcomer_waits_for_the_next_roster),
        cmocka_unit_test(a_quorum_holds_the_first_step_while_its_patience_lasts),
        cmocka_unit_test(an_unused_slice_is_given_out_again_even_in_the_last_step),
        cmocka_unit_test(the_slice_of_a_dead_holder_is_never_given_out_again),
        cmocka_unit_test(a_step_that_nobody_used_never_happened),
        cmocka_unit_test(a_backup_worker_skips_to_the_newest_step),
        cmocka_unit_test(max_staleness_holds_the_fastest),
        cmocka_unit_test(an_async_forecast_is_a_reservation),
        cmocka_unit_test(an_async_job_ends_when_every_push_is_applied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
