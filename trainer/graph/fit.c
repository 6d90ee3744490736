#include "trainer/graph/fit.h"

#include <stdio.h>

#define MIB (1024.0 * 1024.0)

/* Returns the plan if it fits, and else sets *needed_bytes, to 0 after another kind of failure.
 * A hopeless size is turned down before any operation is prepared for it. */
static struct plan *try_size(const struct graph *graph, struct device *device, int batch_size,
                             bool training, size_t room_bytes, size_t *needed_bytes,
                             struct error *error)
{
    *needed_bytes = plan_tensor_bytes(graph, device, batch_size, training);
    if (*needed_bytes > room_bytes)
        return NULL;
    struct plan *plan = plan_create(graph, device, batch_size, training, error);
    *needed_bytes = plan ? plan->arena_bytes : 0;
    if (*needed_bytes <= room_bytes)
        return plan;
    plan_destroy(plan);
    return NULL;
}

struct plan *plan_create_within(const struct graph *graph, struct device *device, int batch_size,
                                bool training, size_t room_bytes, struct error *error)
{
    size_t needed_bytes = 0;
    struct plan *plan =
        try_size(graph, device, batch_size, training, room_bytes, &needed_bytes, error);
    if (plan || needed_bytes == 0)
        return plan;

    /* Memory grows about as the batch does. The margin leaves room for the batch's own pixels.
     * A size that the back end refuses for another reason is halved. */
    char advice[64] = "not even one image fits, so use a smaller model";
    size_t bytes = needed_bytes;
    for (int size = batch_size; size > 1 && !plan;) {
        double factor = bytes > 0 ? 0.9 * (double)room_bytes / (double)bytes : 0.5;
        size = (int)max_u64(1, (uint64_t)(size * factor));
        plan = try_size(graph, device, size, training, room_bytes, &bytes, error);
        if (plan)
            (void)snprintf(advice, sizeof(advice), "--batch-size %d fits", size);
    }
    plan_destroy(plan);
    error_format(error, "a batch of %d needs at least %.0f MiB, and %s has %.0f MiB free: %s",
                 batch_size, ceil((double)needed_bytes / MIB), device->name,
                 floor((double)room_bytes / MIB), advice);
    return NULL;
}
