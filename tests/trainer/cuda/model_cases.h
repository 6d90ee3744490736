/* Whole training steps of a model on a back end, against the CPU back end in fp32. */
#pragma once

#include "trainer/backend/backend.h"

#include <stdio.h>

struct model_case {
    const char *model;
    int image_size, batch_size;

    /* The greatest distance from the reference, over its length. The first is for the logits in
     * evaluation, the loss and batch norm's statistics. The second is for each variable's gradient,
     * and can only tighten what the arithmetic allows: 0.05 in exact fp32, and else 0.7. So 0 asks
     * for just that. */
    double logit_tolerance, gradient_tolerance;
};

/* Takes `steps` steps, each on other images, and compares the last. So with three, a back end that
 * records has run plainly, recorded and replayed; a refusal to record is then a failure, unless
 * options->plain. Writes one line, and returns 0 or 1. */
int model_case_run(const struct model_case *test, const struct backend *backend,
                   const struct device_options *options, int steps, FILE *report);
