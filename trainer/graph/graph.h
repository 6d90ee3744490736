/* A graph describes a network: its variables and layers, for one image size and any batch size.
 * A model builds it (layers.h), and an instance runs it on one device (instance.h). Once it has an
 * instance it is read-only, and any number of instances and threads may share it. */
#ifndef PSD_TRAINER_GRAPH_H
#define PSD_TRAINER_GRAPH_H

#include "proto/base/error.h"
#include "trainer/backend/op.h"

struct graph;

struct graph_options {
    int height, width, channels; /* of the images; at most OP_MAX_PIXEL_CHANNELS channels */
    int classes;
    /* The network sees (pixel / 255 - mean) / std. A std of 0 stands for 1. */
    float mean[OP_MAX_PIXEL_CHANNELS], std[OP_MAX_PIXEL_CHANNELS];
    float label_smoothing; /* in training only */
};

/* The numbers are those of LW_TRAINED, LW_AVERAGED and LW_FROZEN. */
enum variable_kind {
    VARIABLE_TRAINED,
    VARIABLE_AVERAGED, /* batch-norm statistics: the gradient's buffer gets the new value */
    VARIABLE_FROZEN,   /* its gradient's buffer is never touched */
};

#define VARIABLE_NAME_BYTES 96

/* Name, shape and memory order are PyTorch's. Biases and norms are the variables of rank 1. */
struct variable {
    char name[VARIABLE_NAME_BYTES];
    enum variable_kind kind;
    int rank;
    int64_t shape[4];
    size_t count; /* of floats */
    bool head;    /* its shape follows the number of classes */
};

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

/* The op_flops() of one image: forward alone, or with the backward pass. */
double graph_flops(const struct graph *graph, bool training);

#endif
