/* A job that no longer runs: its final values are in the shards' memory, or only in their files. */
#pragma once

#include "psd/psctl/console.h"

/* Both go by the shards' newest States. */
bool resting_is_so(const struct console *console);

/* The newest point that every shard has: in a file or, with `in_memory`, there. */
int resting_find(const struct console *console, bool in_memory, struct point *point,
                 struct error *error);
