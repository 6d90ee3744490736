/* Evaluation on the test set: during training, after it, of a file, or of a job that others train.
 */
#pragma once

#include "trainer/run/run.h"

int run_evaluate_only(struct run *run, struct error *error); /* --eval */

/* Scores and reports the values of the current step, or the final ones. The first needs only the
 * calling team; the second uses all. */
int run_evaluate_midway(struct run *run, struct team *team, const lw_token *token,
                        struct error *error);
int run_evaluate_final(struct run *run, struct error *error);
