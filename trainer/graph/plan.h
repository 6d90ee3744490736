/* A plan is the list of calls that runs a graph at one batch size, and the place in an arena of
 * every buffer that they use. It holds no memory of the device itself. */
#pragma once

#include "trainer/backend/backend.h"
#include "trainer/graph/blocks.h"
#include "trainer/graph/graph.h"
#include "trainer/graph/network.h"

/* The fields of op_buffers that lie in the arena. */
enum slot {
    SLOT_X,
    SLOT_RESIDUAL,
    SLOT_Y,
    SLOT_DY,
    SLOT_DX,
    SLOT_D_RESIDUAL,
    SLOT_SAVED,
    SLOT_WORKSPACE,
    SLOT_UNWANTED, /* for the gradient of a frozen variable whose layer has a trained one too */
    SLOT_COUNT,
};

struct call {
    struct prepared_op *prepared;
    int node; /* the node that it serves */
    bool backward;
    int blocks[SLOT_COUNT]; /* or NONE */
};

struct plan_op {
    struct op op;
    struct op_needs needs;
    struct prepared_op *prepared;
};

struct plan {
    struct device *device;
    int batch_size;
    bool training;

    /* Forward, from the input to the loss, then backward. */
    struct call *calls;
    int call_count, forward_count;

    struct block *blocks;
    int block_count;
    size_t arena_bytes;

    struct plan_op *ops; /* all different; equal layers share one */
    int op_count;
};

struct plan *plan_create(const struct graph *graph, struct device *device, int batch_size,
                         bool training, struct error *error);
void plan_destroy(struct plan *plan); /* accepts NULL */

/* A quick lower bound of a plan's arena_bytes: that of its tensors alone. 0 when out of memory. */
size_t plan_tensor_bytes(const struct graph *graph, struct device *device, int batch_size,
                         bool training);
