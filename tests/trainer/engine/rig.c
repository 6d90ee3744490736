#include "tests/trainer/engine/rig.h"

#include "tests/trainer/engine/op_trial.h"

#include <stdlib.h>
#include <string.h>

int rig_open(struct rig *rig, struct graph *graph, struct device *device,
             const struct instance_options *options, struct error *error)
{
    *rig = (struct rig){.graph = graph, .device = device};
    rig->instance = graph && device ? instance_create(graph, device, options, error) : NULL;
    if (!rig->instance)
        return -1;
    int variables = graph_variable_count(graph);
    rig->values = must_allocate((size_t)variables, sizeof(float *));
    rig->gradients = must_allocate((size_t)variables, sizeof(float *));
    for (int i = 0; i < variables; i++) {
        size_t bytes = graph_variable(graph, i)->count * sizeof(float);
        rig->values[i] = device->backend->allocate(device, bytes, error);
        rig->gradients[i] = device->backend->allocate(device, bytes, error);
        if (!rig->values[i] || !rig->gradients[i])
            return -1;
        graph_initialize(graph, i, 1, rig->values[i]);
        memset(rig->gradients[i], 0xFF, bytes);
    }
    instance_bind(rig->instance, rig->values, rig->gradients);

    const struct graph_options *images = graph_options(graph);
    size_t count = shape_count(
        (struct shape){options->batch_size, images->height, images->width, images->channels});
    uint64_t random = 2;
    rig->pixels = must_allocate(count, 1);
    rig->labels = must_allocate((size_t)options->batch_size, sizeof(int32_t));
    for (size_t i = 0; i < count; i++)
        rig->pixels[i] = (uint8_t)random_next(&random);
    for (int i = 0; i < options->batch_size; i++)
        rig->labels[i] = i % images->classes;
    rig->batch = (struct device_batch){rig->pixels, rig->labels, options->batch_size, 0};
    return 0;
}

void rig_close(struct rig *rig)
{
    instance_destroy(rig->instance);
    for (int i = 0; rig->values && i < graph_variable_count(rig->graph); i++) {
        rig->device->backend->free(rig->device, rig->values[i]);
        rig->device->backend->free(rig->device, rig->gradients[i]);
    }
    if (rig->device)
        rig->device->backend->close(rig->device);
    graph_destroy(rig->graph);
    free(rig->values);
    free(rig->gradients);
    free(rig->pixels);
    free(rig->labels);
}
