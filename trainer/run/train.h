/* The training loop. All that a step does follows from its token, so it needs no care when workers
 * come and go or the job is rolled back. */
#pragma once

#include "trainer/run/run.h"

/* Trains, saves and evaluates, or leaves early on request. */
int run_train(struct run *run, struct error *error);
