/* A job whose values live on shards, named or embedded. Devices copy straight to and from
 * libworker's arenas, which are pinned for them, or compute in them. */
#pragma once

#include "trainer/update/method.h"

extern const struct home shards_home;
