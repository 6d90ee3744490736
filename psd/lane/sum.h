/* The gradients of each chunk's open step. The first is not added to anything: it stays where it
 * arrived, with its weight still to be applied. The last is added by the chunk's rule. So with two
 * workers a gradient is read once and never copied. */
#pragma once

#include "psd/lane/pool.h"
#include "psd/lane/rule.h"

struct gradient {
    uint32_t worker;
    struct term term;
    struct inbox *inbox; /* in which it lies, or NULL in the worker's arena */
    const union tuning *tuning;
    bool quiet; /* as in Work */
};

struct sum {
    struct term term;  /* of the gradients that are kept, which lies in one of the next three */
    float *store;      /* the accumulator; a full chunk has one of the pool while it needs it */
    struct loan *loan; /* a receive buffer */
    uint32_t holder;   /* this worker's arena, unless 0 */

    uint32_t count;
    double total_weight;
    uint32_t setter;     /* the longest-serving contributor, who has the lowest id, */
    union tuning tuning; /* and whose tuning the step has */
};

struct sums {
    const struct holdings *holdings;
    struct pool *pool;
    struct sum *at;
    float *stores; /* of the chunks that are not full */
    size_t stores_bytes;
};

/* Returns false when out of memory. It is to be freed even then. */
bool sums_init(struct sums *sums, const struct holdings *holdings, struct pool *pool);
void sums_free(struct sums *sums);

/* A gradient is first counted, and then either kept or given to sum_closing(). */
void sum_count(struct sums *sums, uint32_t index, const struct gradient *gradient);
void sum_keep(struct sums *sums, uint32_t index, const struct gradient *gradient);

/* `last` may be NULL. The result is valid until sum_empty(). */
struct closing sum_closing(const struct sums *sums, uint32_t index, const struct gradient *last);
void sum_empty(struct sums *sums, uint32_t index);

/* The worker's arena is about to go away. */
void sum_release(struct sums *sums, uint32_t index, uint32_t worker);
