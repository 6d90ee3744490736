/* A job with no shard: its values and optimizer stay on the devices, and its tokens are counted out
 * here. The host never waits for an update; the devices' streams do. */
#pragma once

#include "trainer/update/method.h"

extern const struct home resident_home;

/* What follows also serves another home whose values are on the devices. */

/* How many arrays of state the optimizer has: 0, 1 or 2. */
int resident_arrays(const lw_optimizer *optimizer);

/* As those of struct home. */
int resident_prepare(struct update *update, struct error *error);
int resident_deliver(struct update *update, struct bucket bucket, struct error *error);
int resident_fetch(struct update *update, float *const *values, struct error *error);

/* Copies a host array for each variable to every device. */
int resident_fill(struct update *update, float *const *initial, struct error *error);

/* Queues the optimizer for a range on a device that holds its mean gradient. */
void resident_apply(struct update *update, int device, struct place range);
