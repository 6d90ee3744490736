/* A run's settings, as the header of its log and as JSON. */
#pragma once

#include "trainer/run/run.h"

/* Prints the header and notes the settings, once the first token has told the size of the job.
 * Later calls do nothing. */
void run_describe(struct run *run);

/* Reports what bounded the run. */
void run_conclude(struct run *run, const struct time_spent *spent);
