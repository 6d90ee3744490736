/* A description of a job for tests: plain SGD, and variables that are added one by one. */
#pragma once

#include <stdio.h>

#include "proto/spec.h"

#define TEST_VARIABLES 64

/* It points into itself, so it stays in place. */
struct test_job {
    Pb__Job spec;
    Pb__Optimizer optimizer, second, *optimizers[2]; /* `second` counts once n_optimizers is 2 */
    double weight_decays[2];
    Pb__Variable variables[TEST_VARIABLES], *list[TEST_VARIABLES];
    uint64_t shapes[TEST_VARIABLES][2];
    char names[TEST_VARIABLES][8];
};

static inline void test_job_init(struct test_job *job)
{
    *job = (struct test_job){.spec = PB__JOB__INIT, .optimizer = PB__OPTIMIZER__INIT};
    job->optimizer.n_weight_decays = COUNT_OF(job->weight_decays);
    job->optimizer.weight_decays = job->weight_decays;
    pb__optimizer__init(&job->second);
    job->optimizers[0] = &job->optimizer;
    job->optimizers[1] = &job->second;
    job->spec.n_optimizers = 1;
    job->spec.optimizers = job->optimizers;
    job->spec.variables = job->list;
}

/* They are named v0, v1, ... */
static inline void test_job_add(struct test_job *job, uint64_t rows, uint64_t columns)
{
    unsigned at = job->spec.n_variables++ % TEST_VARIABLES;
    Pb__Variable *variable = job->list[at] = &job->variables[at];
    pb__variable__init(variable);
    snprintf(job->names[at], sizeof job->names[at], "v%u", at);
    job->shapes[at][0] = rows;
    job->shapes[at][1] = columns;
    variable->name = job->names[at];
    variable->n_shape = 2;
    variable->shape = job->shapes[at];
}
