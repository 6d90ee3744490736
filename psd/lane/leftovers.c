#include "psd/lane/leftovers.h"

#include <stdlib.h>

#include "proto/base/util.h"

#define BUCKETS 1024

struct leftover {
    TAILQ_ENTRY(leftover) link;
    struct leftover *next; /* in its bucket */
    uint64_t site;
    uint32_t piece, count;
    float residual[];
};

/* Returns the end of the bucket if there is none. */
static struct leftover **find(const struct leftovers *leftovers, uint64_t site, uint32_t piece,
                              uint32_t count)
{
    uint64_t hash = site << 32 | piece;
    struct leftover **link = &leftovers->buckets[random_next(&hash) % BUCKETS];
    while (*link && ((*link)->site != site || (*link)->piece != piece || (*link)->count != count))
        link = &(*link)->next;
    return link;
}

static void trim(struct leftovers *leftovers, uint64_t most)
{
    for (struct leftover *oldest = TAILQ_FIRST(&leftovers->all), *next = NULL;
         oldest && leftovers->kept > most; oldest = next) {
        next = TAILQ_NEXT(oldest, link);
        *find(leftovers, oldest->site, oldest->piece, oldest->count) = oldest->next;
        TAILQ_REMOVE(&leftovers->all, oldest, link);
        leftovers->kept -= oldest->count;
        free(oldest);
    }
}

float *leftovers_of(struct leftovers *leftovers, uint64_t site, uint32_t piece, uint32_t count,
                    uint64_t most)
{
    if (!leftovers->buckets) {
        TAILQ_INIT(&leftovers->all);
        if (!(leftovers->buckets = calloc(BUCKETS, sizeof(struct leftover *))))
            return NULL;
    }
    struct leftover **link = find(leftovers, site, piece, count), *found = *link;
    if (found) {
        TAILQ_REMOVE(&leftovers->all, found, link);
    } else if ((found = *link = calloc(1, sizeof *found + count * sizeof(float)))) {
        *found = (struct leftover){.site = site, .piece = piece, .count = count};
        leftovers->kept += count;
    } else {
        return NULL;
    }
    trim(leftovers, most);
    TAILQ_INSERT_TAIL(&leftovers->all, found, link);
    return found->residual;
}

void leftovers_free(struct leftovers *leftovers)
{
    trim(leftovers, 0);
    free(leftovers->buckets);
}
