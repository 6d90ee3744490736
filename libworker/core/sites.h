/* The buffers that a caller sums again and again as int8, as it does its gradients, and what the
 * last sum of each rounded away. A buffer is known by its place, so one that overlaps it ends it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

struct site {
    TAILQ_ENTRY(site) link;
    uint64_t id; /* from 1 */
    uint64_t stream;
    const float *floats;
    size_t count;
    float *residual; /* NULL until its second sum */
    uint32_t users;
};

struct sites {
    TAILQ_HEAD(, site) all; /* the least recently used first */
    uint32_t count;
    uint64_t last_id;
    uint64_t kept; /* the elements of all residuals */
};

void sites_init(struct sites *sites);

/* None may be in use. */
void sites_clear(struct sites *sites);

/* The site of a sum, until site_release(). NULL for a buffer's first, or when out of memory. */
struct site *sites_take(struct sites *sites, uint64_t stream, const float *floats, size_t count);

static inline void site_release(struct site *site)
{
    if (site)
        site->users--;
}
