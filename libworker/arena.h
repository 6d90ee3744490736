/* A worker's values and gradients: two page-aligned arenas, end to end, that a shard on the same
 * host can map. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"

struct arenas {
    float *values, *gradients;
    size_t size_bytes;     /* of each */
    int fd;                /* of a sealed memfd that holds both, or -1 if they are private */
    float *next_gradients; /* their half of that file, between a renewal and arenas_settle() */
};

/* Falls back to private memory where there are no memfds. */
int arenas_create(struct arenas *arenas, size_t size_bytes, bool shareable, struct error *error);

/* For a range that is still zeros and will all be used: takes its memory now, in huge pages if the
 * kernel has them. A socket sends and fills those with less work. */
void arenas_make_huge(const struct arenas *arenas, float *first, size_t count);

/* Leaves the old pages to whoever has them; nobody has those of private arenas, so they stay. The
 * values move to a new memfd. Another thread may be writing gradients, and a copy would lose that,
 * so they only become copy-on-write. */
int arenas_renew(struct arenas *arenas, struct error *error);

/* Moves the gradients to the new memfd too, which must happen before `fd` is used again. Nobody may
 * write them meanwhile. False when out of memory. */
bool arenas_settle(struct arenas *arenas);

/* In a forked child, where nothing else is done with them afterwards: closes the file, and keeps
 * the child's writes from the parent. `arenas` may be zeros. */
void arenas_disown(const struct arenas *arenas);

/* `arenas` may be zeros. */
void arenas_free(struct arenas *arenas);
