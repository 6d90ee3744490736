/* A worker's values and gradients: two page-aligned arenas, end to end, that a shard on the same
 * host can map. */
#ifndef LW_ARENA_H
#define LW_ARENA_H

#include <stdbool.h>

#include "proto/base/error.h"

struct arenas {
    float *values, *gradients;
    size_t size_bytes; /* of each */
    int fd;            /* of a sealed memfd that holds both, or -1 if they are private */
};

/* Falls back to private memory where there are no memfds. */
int arenas_create(struct arenas *arenas, size_t size_bytes, bool shareable, struct error *error);

/* Copies both to a new memfd and maps that in their place. Whoever has the old pages keeps them.
 * Nobody has those of private arenas, so they stay. */
int arenas_renew(struct arenas *arenas, struct error *error);

/* `arenas` may be zeros. */
void arenas_free(struct arenas *arenas);

#endif
