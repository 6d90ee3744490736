/* Plans within the memory that a device has left. */
#pragma once

#include "trainer/graph/plan.h"

/* As plan_create(), but if the arena would exceed `room_bytes`, the error says how much it needs
 * and which batch size fits. */
struct plan *plan_create_within(const struct graph *graph, struct device *device, int batch_size,
                                bool training, size_t room_bytes, struct error *error);
