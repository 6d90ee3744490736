/* A thread that takes buckets in turn, so that a device's own thread never waits for a copy. */
#pragma once

#include "trainer/update/placement.h"

struct courier;

typedef int (*courier_errand)(void *context, struct bucket bucket, struct error *error);

/* At most `capacity` buckets come between two calls of courier_drain(). Without `threaded`, each
 * errand runs inside courier_post(). */
struct courier *courier_create(courier_errand errand, void *context, int capacity, bool threaded,
                               struct error *error);

/* Lets the posted errands end first. Accepts NULL. */
void courier_destroy(struct courier *courier);

/* One thread at a time posts or drains. */
void courier_post(struct courier *courier, struct bucket bucket);

/* Waits for every errand. After one has failed no other runs, and this reports it. */
int courier_drain(struct courier *courier, struct error *error);
