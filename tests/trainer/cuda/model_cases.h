/* Whole training steps of a model on a back end, against the CPU back end in fp32. */
#ifndef PSD_TESTS_MODEL_CASES_H
#define PSD_TESTS_MODEL_CASES_H

#include "trainer/backend/backend.h"

#include <stdio.h>

struct model_case {
    const char *model;
    int image_size, batch_size;

    /* The greatest distance from the reference, over its length: of the logits in evaluation, and
     * of all gradients together. In bf16, deep networks with batch norm magnify rounding at their
     * initial values until gradients say nothing; 0 there asks only that they be finite. */
    double logit_tolerance, gradient_tolerance;
};

/* Takes `steps` steps, each on other images, and compares the last. So with three, a back end that
 * records has run plainly, recorded and replayed; a refusal to record is then a failure, unless
 * options->plain. Writes one line, and returns 0 or 1. */
int model_case_run(const struct model_case *test, const struct backend *backend,
                   const struct device_options *options, int steps, FILE *report);

#endif
