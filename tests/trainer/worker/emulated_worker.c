/* `worker` on emulated GPUs, which take a real card's time and compute nothing. Everything above
 * the back end is the real code. A step of ResNet-50 at batch 12 takes EMULATED_STEP_MS (default
 * 281, as published for a K80), and copies and sums run at the 10 GB/s of a PCIe 3 slot. */
#include "trainer/models/model.h"
#include "trainer/run/worker.h"

#include <stdlib.h>

#define PUBLISHED_BATCH 12
#define PUBLISHED_STEP_MS 281
#define K80_MEMORY_BYTES ((size_t)12 << 30)
#define BYTES_PER_S 10e9

static struct device *open_timed(const struct device_options *options, struct error *error)
{
    const struct model *model = model_find("resnet50");
    struct graph_options usual = model_usual_options(model);
    struct graph *graph = model_build(model, &usual, error);
    if (!graph)
        return NULL;
    const char *text = getenv("EMULATED_STEP_MS");
    double step_s = (text ? strtod(text, NULL) : PUBLISHED_STEP_MS) / 1e3;
    struct device_options timed = *options;
    timed.emulated_flops_per_s = graph_flops(graph, true) * PUBLISHED_BATCH / step_s;
    timed.emulated_bytes_per_s = BYTES_PER_S;
    graph_destroy(graph);
    struct device *device = backend_emulated()->open(&timed, error);
    if (device)
        device->memory_bytes = K80_MEMORY_BYTES;
    return device;
}

static const struct backend *emulated_devices(UNUSED struct error *error)
{
    static struct backend table;
    table = *backend_emulated();
    table.open = open_timed;
    return &table;
}

int main(int argc, char **argv)
{
    return worker_main(argc, argv, emulated_devices);
}
