#include "psd/lane/sum.h"

#include <stdlib.h>

#include "proto/pages.h"

#define SMALLEST_LOANED_ELEMENTS 1024

static bool is_full(const struct sums *sums, uint32_t index)
{
    return holding_bytes(&sums->holdings->at[index]) == sums->pool->block_bytes;
}

static bool accumulates(const struct sums *sums, uint32_t index)
{
    return !sums->holdings->spec->async && rule_of(sums->holdings->at[index].chunk);
}

static size_t store_elements(const struct sums *sums, uint32_t index)
{
    bool has_store = accumulates(sums, index) && !is_full(sums, index);
    return has_store ? round_up(sums->holdings->at[index].chunk->count, LAYOUT_ALIGNMENT) : 0;
}

bool sums_init(struct sums *sums, const struct holdings *holdings, struct pool *pool)
{
    *sums = (struct sums){.holdings = holdings, .pool = pool};
    size_t full = 0, borrowers = 0;
    for (uint32_t i = 0; i < holdings->count; i++) {
        full += accumulates(sums, i) && is_full(sums, i);
        borrowers += store_elements(sums, i) >= SMALLEST_LOANED_ELEMENTS;
        sums->stores_bytes += store_elements(sums, i) * sizeof(float);
    }
    sums->at = calloc(holdings->count + 1, sizeof *sums->at);
    float *next = sums->stores = pages_alloc(sums->stores_bytes);
    if (!sums->at || !next || !pool_reserve(pool, full + min_u64(borrowers, POOL_LOANS)))
        return false;
    for (uint32_t i = 0; i < holdings->count; i++) {
        sums->at[i].store = store_elements(sums, i) ? next : NULL;
        next += store_elements(sums, i);
    }
    return true;
}

void sums_free(struct sums *sums)
{
    pages_free(sums->stores, sums->stores_bytes);
    free(sums->at);
}

/* Makes the accumulator hold the first gradient as it is, or else add another. */
static void accumulate(struct sums *sums, uint32_t index, struct term earlier, struct term last)
{
    struct sum *sum = &sums->at[index];
    float pending_weight = earlier.data ? 1 : last.weight;
    if (!earlier.data)
        last.weight = 1;
    if (!sum->store)
        sum->store = pool_take(sums->pool);
    sums->holdings->kernels->add(sum->store, earlier, last, sums->holdings->at[index].chunk->count);
    pool_repay(sums->pool, &sum->loan);
    sum->term = (struct term){.data = sum->store, .weight = pending_weight};
    sum->holder = 0;
}

void sum_count(struct sums *sums, uint32_t index, const struct gradient *gradient)
{
    struct sum *sum = &sums->at[index];
    if (sum->count++ == 0 || gradient->worker < sum->setter) {
        sum->setter = gradient->worker;
        sum->tuning = *gradient->tuning;
    }
    sum->total_weight += gradient->term.weight;
}

/* Whether the gradient's memory can be had until the step closes. */
static bool leave_in_place(struct sums *sums, uint32_t index, const struct gradient *gradient)
{
    struct sum *sum = &sums->at[index];
    if (!gradient->inbox)
        sum->holder = gradient->worker;
    else if (is_full(sums, index))
        sum->store = inbox_swap(gradient->inbox);
    else if (sums->holdings->at[index].chunk->count >= SMALLEST_LOANED_ELEMENTS)
        sum->loan = inbox_lend(gradient->inbox);
    return sum->holder || sum->loan || is_full(sums, index);
}

void sum_keep(struct sums *sums, uint32_t index, const struct gradient *gradient)
{
    struct sum *sum = &sums->at[index];
    if (!sum->term.data && !gradient->term.bf16 && leave_in_place(sums, index, gradient))
        sum->term = gradient->term;
    else
        accumulate(sums, index, sum->term, gradient->term);
}

struct closing sum_closing(const struct sums *sums, uint32_t index, const struct gradient *last)
{
    const struct sum *sum = &sums->at[index];
    return (struct closing){
        .earlier = last ? sum->term : (struct term){0},
        .last = last ? last->term : sum->term,
        .count = sum->count,
        .total_weight = (float)sum->total_weight,
        .tuning = &sum->tuning,
    };
}

void sum_empty(struct sums *sums, uint32_t index)
{
    struct sum *sum = &sums->at[index];
    if (sum->store && is_full(sums, index)) {
        pool_give(sums->pool, sum->store);
        sum->store = NULL;
    }
    pool_repay(sums->pool, &sum->loan);
    *sum = (struct sum){.store = sum->store};
}

void sum_release(struct sums *sums, uint32_t index, uint32_t worker)
{
    if (sums->at[index].holder == worker)
        accumulate(sums, index, (struct term){0}, sums->at[index].term);
}
