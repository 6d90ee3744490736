/* A job on shards, named or embedded: all of the trainer's calls to libworker. Devices copy
 * straight to and from its arenas, which are pinned for them, or compute in them. */
#pragma once

#include "trainer/update/method.h"

extern const struct home shards_home;

int shards_finish(struct update *update, struct error *error);
