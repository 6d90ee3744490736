/* Checking a job, and naming the first difference between two. */
#include "proto/bounds.h"
#include "tests/unit/jobs.h"
#include "tests/unit/testing.h"

static struct test_job ours, theirs;
static struct error error;

static void make_twins(void)
{
    for (struct test_job *job = &ours; job; job = job == &ours ? &theirs : NULL) {
        test_job_init(job);
        test_job_add(job, 10, 784);
        test_job_add(job, 1, 10);
    }
}

/* An optimizer of its own. */
static Pb__Optimizer *give_v1(struct test_job *job)
{
    job->spec.n_optimizers = 2;
    job->variables[1].group = 1;
    return &job->second;
}

/* One change to our job is seen by `compare`, and by neither of the other two. */
#define assert_differs(change, compare, sentence)                                                  \
    (make_twins(), (change), check_difference(spec_compare_##compare, sentence))

static void check_difference(int (*expected)(const Pb__Job *, const Pb__Job *, struct error *),
                             const char *sentence)
{
    int (*const comparisons[])(const Pb__Job *, const Pb__Job *, struct error *) = {
        spec_compare_model, spec_compare_method, spec_compare_terms};
    for (size_t i = 0; i < COUNT_OF(comparisons); i++) {
        int result = comparisons[i](&ours.spec, &theirs.spec, &error);
        assert_int_equal(result, comparisons[i] == expected ? -1 : 0);
        if (result < 0)
            assert_string_equal(error.text, sentence);
    }
}

static void names_a_difference_of_model(void **state UNUSED)
{
    assert_differs(ours.names[1][0] = 'w', model, "variable 1 is 'w1' here and 'v1' there");
    assert_differs((ours.shapes[0][0] = 784, ours.shapes[0][1] = 10), model,
                   "variable 'v0' is 784x10 here and 10x784 there");
    assert_differs(ours.variables[1].n_shape = 0, model,
                   "variable 'v1' is a scalar here and 1x10 there");
    assert_differs(test_job_add(&ours, 1, 1), model, "variable 'v2' is missing there");
    assert_differs(ours.spec.n_variables = 1, model, "variable 'v1' is missing here");
    assert_differs(ours.variables[1].kind = VARIABLE_FROZEN, model,
                   "variable 'v1' is frozen here and trained there");
    assert_int_equal(spec_compare_shapes(&ours.spec, &theirs.spec, &error), 0);
    assert_differs(ours.optimizer.kind = OPTIMIZER_ADAM, model,
                   "variable 'v0': the optimizer is 'Adam' here and 'SGD' there");
    assert_differs(give_v1(&ours)->kind = OPTIMIZER_ADAGRAD, model,
                   "variable 'v1': the optimizer is 'Adagrad' here and 'SGD' there");
}

static void names_a_difference_of_method(void **state UNUSED)
{
    assert_differs(ours.spec.async = true, method, "the mode is 'async' here and 'sync' there");
    assert_differs(ours.spec.data = "cifar", method, "the data is 'cifar' here and '' there");
    assert_differs((ours.optimizer.momentum = 0.9, theirs.optimizer.momentum = 0.8), method,
                   "variable 'v0': momentum is 0.9 here and 0.8 there");
    assert_differs(ours.optimizer.epsilon = 1e-8, method,
                   "variable 'v0': epsilon is 1e-08 here and 0 there");
    assert_differs(give_v1(&ours)->rate_decay = 2, method,
                   "variable 'v1': lr_decay is 2 here and 0 there");
    assert_differs(give_v1(&ours)->initial_sum = 2, method,
                   "variable 'v1': initial_accumulator_value is 2 here and 0 there");
    assert_differs((ours.weight_decays[1] = 0.5, ours.variables[1].group = 1), method,
                   "variable 'v1': weight decay is 0.5 here and 0 there");
}

static void names_a_difference_of_terms(void **state UNUSED)
{
    assert_differs(ours.spec.wire = 1, terms, "the wire format is 'bf16' here and 'fp32' there");
    assert_differs(ours.spec.steps = 150137, terms,
                   "the length in steps is 150137 here and 0 there");
    assert_differs(ours.spec.aggregate = 3, terms, "aggregate is 3 here and 0 there");
}

static void the_numbering_of_groups_is_no_difference(void **state UNUSED)
{
    make_twins();
    ours.weight_decays[1] = theirs.weight_decays[0] = 0.5;
    ours.variables[0].group = theirs.variables[1].group = 1;
    check_difference(NULL, "");
    ours.spec.n_optimizers = 2;
    check_difference(NULL, "");
    assert_int_equal(spec_fingerprint(&ours.spec), spec_fingerprint(&theirs.spec));
    ours.second.momentum = 0.5;
    assert_int_not_equal(spec_fingerprint(&ours.spec), spec_fingerprint(&theirs.spec));
    assert_int_equal(spec_compare_model(&ours.spec, &theirs.spec, &error), -1);
}

#define assert_refused(change, advice) (make_twins(), (change), check_refused(advice))

static void check_refused(const char *advice)
{
    uint8_t bytes[1024];
    struct packed_spec job;
    assert_int_equal(spec_unpack(&job, bytes, pb__job__pack(&ours.spec, bytes), &error), -1);
    assert_contains(error.text, advice);
}

static void refuses_a_job_that_makes_no_sense(void **state UNUSED)
{
    assert_refused((ours.spec.n_variables = 0, ours.spec.async = true),
                   "collectives need sync mode");
    assert_refused(ours.names[1][1] = '0', "two variables are named 'v0'");
    assert_refused(ours.names[1][0] = '\0', "name must have 1 to 255 bytes");
    assert_refused(ours.variables[0].kind = 4, "trained, averaged, frozen or held");
    assert_refused(ours.variables[0].kind = VARIABLE_HELD, "either all variables are held or none");
    assert_refused(ours.variables[0].group = 2, "does not exist");
    assert_refused(ours.shapes[0][0] = ours.shapes[0][1] = (uint64_t)1 << 32, "limit of 1 TiB");
    assert_refused((ours.shapes[0][0] = 1, ours.shapes[0][1] = MAX_ELEMENTS), "limit of 1 TiB");
    assert_refused(ours.spec.n_optimizers = 0, "each with an optimizer");
    assert_refused(ours.optimizer.n_weight_decays = !!give_v1(&ours), "each with an optimizer");
    assert_refused(give_v1(&ours)->kind = OPTIMIZER_ASSIGN, "the optimizer must be");
    assert_refused(give_v1(&ours)->initial_sum = 1e300, "initial_accumulator_value");
    assert_refused(ours.optimizer.beta1 = 1, "below 1");
    assert_refused(ours.optimizer.momentum = NAN, "must be finite");
    assert_refused(ours.optimizer.nesterov = true, "Nesterov needs");
    assert_refused(ours.spec.wire = 200, "wire format 200 is unknown");
    assert_refused(ours.spec.max_staleness = 1, "needs async mode");
    assert_refused(ours.spec.aggregate = ours.spec.async = 1, "needs sync mode");
    assert_refused(ours.spec.aggregate = ours.spec.deterministic = 1, "choose one");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_a_difference_of_model),
        cmocka_unit_test(names_a_difference_of_method),
        cmocka_unit_test(names_a_difference_of_terms),
        cmocka_unit_test(the_numbering_of_groups_is_no_difference),
        cmocka_unit_test(refuses_a_job_that_makes_no_sense),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
