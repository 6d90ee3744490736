/* A job with no shard: its values and optimizer stay on the devices, and its tokens are counted out
 * here. The host never waits for an update; the devices' streams do. */
#pragma once

#include "trainer/update/method.h"

extern const struct home resident_home;

/* Queues the optimizer for a range on a device that holds its mean gradient. */
void resident_apply(struct update *update, int device, struct place range);
