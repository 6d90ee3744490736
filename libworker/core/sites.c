#include "libworker/core/sites.h"

#include <stdlib.h>

#include "proto/pages.h"

#define MOST_SITES 4096

void sites_init(struct sites *sites)
{
    TAILQ_INIT(&sites->all);
}

static void forget(struct sites *sites, struct site *site)
{
    TAILQ_REMOVE(&sites->all, site, link);
    sites->count--;
    sites->kept -= site->residual ? site->count : 0;
    pages_discard(site->residual, site->count * sizeof(float));
    free(site);
}

void sites_clear(struct sites *sites)
{
    for (struct site *site = TAILQ_FIRST(&sites->all), *next = NULL; site; site = next) {
        next = TAILQ_NEXT(site, link);
        forget(sites, site);
    }
}

static bool overlaps(const struct site *site, const float *floats, size_t count)
{
    return (uintptr_t)site->floats < (uintptr_t)(floats + count) &&
           (uintptr_t)floats < (uintptr_t)(site->floats + site->count);
}

/* One buffer may be summed over several communicators. */
static void add(struct sites *sites, uint64_t stream, const float *floats, size_t count)
{
    for (struct site *site = TAILQ_FIRST(&sites->all), *next = NULL; site; site = next) {
        next = TAILQ_NEXT(site, link);
        bool replaced =
            overlaps(site, floats, count) && (site->floats != floats || site->count != count);
        if (site->users == 0 && (replaced || sites->count >= MOST_SITES))
            forget(sites, site);
    }
    struct site *site = malloc(sizeof *site);
    if (!site)
        return;
    *site =
        (struct site){.id = ++sites->last_id, .stream = stream, .floats = floats, .count = count};
    TAILQ_INSERT_TAIL(&sites->all, site, link);
    sites->count++;
}

struct site *sites_take(struct sites *sites, uint64_t stream, const float *floats, size_t count)
{
    struct site *site = TAILQ_FIRST(&sites->all);
    while (site && (site->floats != floats || site->count != count || site->stream != stream))
        site = TAILQ_NEXT(site, link);
    if (!site) {
        add(sites, stream, floats, count);
        return NULL;
    }
    TAILQ_REMOVE(&sites->all, site, link);
    TAILQ_INSERT_TAIL(&sites->all, site, link);
    if (!site->residual && (site->residual = pages_alloc(count * sizeof(float))))
        sites->kept += count;
    site->users += site->residual != NULL;
    return site->residual ? site : NULL;
}
