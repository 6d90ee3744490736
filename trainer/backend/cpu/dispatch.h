/* Finds the kernel for an operation, and gives it its workspace and its type of activations. */
#pragma once

#include "trainer/backend/backend.h"

/* options->precision is not AUTO. */
struct prepared_op *dispatch_prepare(const struct device_options *options, const struct op *op,
                                     struct op_needs *needs, struct error *error);
void dispatch_release(struct prepared_op *prepared);
int dispatch_run(const struct prepared_op *prepared, const struct op_buffers *buffers,
                 bool backward, struct error *error);
