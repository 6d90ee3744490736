/* A model on a device in the host's memory, with its variables and a batch of noise. */
#pragma once

#include "trainer/graph/instance.h"
#include "trainer/models/model.h"

struct rig {
    struct graph *graph;
    struct device *device;
    struct instance *instance;
    float **values, **gradients; /* gradients start as NaN */
    uint8_t *pixels;
    int32_t *labels;
    struct device_batch batch;
};

/* Takes over the graph and the device, and fails with the error that is there if either is NULL.
 * The rig must be closed in any case. */
int rig_open(struct rig *rig, struct graph *graph, struct device *device,
             const struct instance_options *options, struct error *error);
void rig_close(struct rig *rig);
