/* A graph describes a network: its variables and layers, for one image size and any batch size.
 * A model builds it (layers.h), and an instance runs it on one device (instance.h). Once it has an
 * instance it is read-only, and any number of instances and threads may share it. */
#pragma once

#include "proto/base/error.h"
#include "trainer/graph/description.h"

struct graph;

void graph_destroy(struct graph *graph); /* accepts NULL */

const struct graph_options *graph_options(const struct graph *graph);

/* Variables are numbered from 0 in the order of their first use. */
int graph_variable_count(const struct graph *graph);
const struct variable *graph_variable(const struct graph *graph, int variable);

/* The number of floats in trained and frozen variables: PyTorch's count of parameters. */
size_t graph_parameter_count(const struct graph *graph);

/* Fills `value`, on the host, from the distribution that PyTorch's model starts with. The result
 * depends only on the seed and on the variable's number and shape. */
void graph_initialize(const struct graph *graph, int variable, uint64_t seed, float *value);

/* Before the first instance: makes a trained variable frozen. Backward then skips its gradient,
 * and all work that no other gradient needs. Batch-norm statistics stay averaged. */
void graph_freeze(struct graph *graph, int variable);

/* For layers.c: works out which tensors need a gradient, from the kinds of the variables. */
void graph_trace_gradients(struct graph *graph);

/* The operations of a finished graph in order, as an instance would prepare them, except that
 * `accumulate` is never set. `channel_unit` is device.input_channel_unit. */
int graph_op_count(const struct graph *graph);
struct op graph_op(const struct graph *graph, int index, int batch_size, int channel_unit,
                   bool training);

/* The op_flops() of one image: forward alone, or with the backward pass. */
double graph_flops(const struct graph *graph, bool training);
