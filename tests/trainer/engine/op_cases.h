/* One list of cases for every back end. Each operation must agree with the plain fp32 CPU back end,
 * its gradients with finite differences, and it must keep to its buffers and to op.h. */
#pragma once

#include "trainer/backend/backend.h"

#include <stdio.h>

/* Opens a device, runs every case, and writes a line for each failure and one summary. Returns the
 * number of failures. Finite differences need fp32 and `exact`; with `deterministic` a second run,
 * replayed from a recording where there can be one, must give the same bits. */
int op_cases_run(const struct backend *backend, const struct device_options *options, FILE *report);

/* The same for other cases: see op_trial.h. */
struct op_case;
int op_cases_run_these(const struct backend *backend, const struct device_options *options,
                       const struct op_case *cases, size_t count, FILE *report);
