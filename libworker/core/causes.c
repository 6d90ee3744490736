#include "libworker/core/causes.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A report is no longer than its connection is old, so this only keeps sums from overflowing. */
#define LONGEST_DELAY_NS ((uint64_t)1 << 50)

static uint64_t plausible(uint64_t ns)
{
    return min_u64(ns, LONGEST_DELAY_NS);
}

/* A newcomer to a full table takes over the lightest entry with its weight, so that a worker with
 * more than its share of the blame is never forgotten. */
static void blame(struct causes *causes, const Pb__Delays *delays)
{
    struct culprit *chosen = causes->culprits;
    for (struct culprit *culprit = chosen; culprit < causes->culprits + CULPRITS; culprit++) {
        if (culprit->worker == delays->worker) {
            chosen = culprit;
            break;
        }
        if (culprit->ns < chosen->ns)
            chosen = culprit;
    }
    if (chosen->worker != delays->worker) {
        chosen->worker = delays->worker;
        snprintf(chosen->name, sizeof chosen->name, "%s", delays->name);
    }
    chosen->ns += plausible(delays->held_ns) + plausible(delays->alone_ns);
}

static void note(struct causes *causes, struct delay_sums *sums, const Pb__Delays *delays)
{
    if (!delays)
        return;
    sums->told = true;
    sums->held_ns += plausible(delays->held_ns);
    sums->crossing_ns += plausible(delays->crossing_ns);
    sums->alone_ns += plausible(delays->alone_ns);
    sums->holding_ns += plausible(delays->holding_ns);
    sums->busy_ns += plausible(delays->busy_ns);
    if (delays->worker)
        blame(causes, delays);
}

void causes_note_queue(struct causes *causes, const Pb__Delays *delays)
{
    note(causes, &causes->sums, delays);
}

void causes_note_link(struct causes *causes, uint32_t link, uint32_t shard,
                      const Pb__Delays *delays)
{
    causes->by_link[link].shard = shard;
    note(causes, &causes->by_link[link], delays);
}

/* A worker whose loop is slow is so on every lane, and gets the blame that all of them agree on.
 * One whose link is slow serves its lanes in any order, so there the longest wait counts. */
static void gather(struct causes *causes)
{
    struct delay_sums all = {.held_ns = UINT64_MAX};
    for (uint32_t i = 0; i < causes->link_count; i++) {
        struct delay_sums *link = &causes->by_link[i];
        if (!link->told)
            continue;
        all.told = true;
        all.held_ns = min_u64(all.held_ns, link->held_ns);
        all.crossing_ns = max_u64(all.crossing_ns, link->crossing_ns);
        all.alone_ns = max_u64(all.alone_ns, link->alone_ns);
        all.holding_ns = max_u64(all.holding_ns, link->holding_ns);
        if (link->busy_ns > all.busy_ns) {
            all.busy_ns = link->busy_ns;
            causes->sums.shard = link->shard;
        }
        *link = (struct delay_sums){0};
    }
    if (all.told) {
        causes->sums.held_ns += all.held_ns;
        causes->sums.crossing_ns += all.crossing_ns;
        causes->sums.alone_ns += all.alone_ns;
        causes->sums.holding_ns += all.holding_ns;
        causes->sums.busy_ns += all.busy_ns;
    }
}

bool causes_open(struct causes *causes, uint32_t link_count)
{
    causes->by_link = calloc(link_count, sizeof *causes->by_link);
    causes->link_count = causes->by_link ? link_count : 0;
    return causes->by_link != NULL;
}

void causes_close(struct causes *causes)
{
    gather(causes);
    free(causes->by_link);
    causes->by_link = NULL;
    causes->link_count = 0;
}

void causes_take(struct causes *causes, lw_waits *waits)
{
    gather(causes);
    const struct culprit *worst = causes->culprits;
    double blamed_ns = 0;
    for (const struct culprit *culprit = worst; culprit < causes->culprits + CULPRITS; culprit++) {
        blamed_ns += (double)culprit->ns;
        worst = culprit->ns > worst->ns ? culprit : worst;
    }
    waits->for_others_ns = (int64_t)min_u64(causes->sums.held_ns, MAX_COUNTER);
    waits->for_links_ns = (int64_t)min_u64(causes->sums.crossing_ns, MAX_COUNTER);
    waits->for_last_ns = (int64_t)min_u64(causes->sums.alone_ns, MAX_COUNTER);
    waits->by_others_ns = (int64_t)min_u64(causes->sums.holding_ns, MAX_COUNTER);
    waits->shard_cpu_ns = (int64_t)min_u64(causes->sums.busy_ns, MAX_COUNTER);
    waits->shard = (int)causes->sums.shard;
    double own_doing_ns = (double)waits->for_others_ns + (double)waits->for_last_ns;
    if (own_doing_ns > 0 && blamed_ns > 0) {
        waits->worker = (int)worst->worker;
        waits->for_worker_ns =
            (int64_t)fmin(own_doing_ns * ((double)worst->ns / blamed_ns), (double)MAX_COUNTER);
        snprintf(waits->worker_name, sizeof waits->worker_name, "%s", worst->name);
    }
    causes->sums = (struct delay_sums){0};
    memset(causes->culprits, 0, sizeof causes->culprits);
}

void causes_note_own_time(struct causes *causes, uint64_t serial, uint64_t clock_ns)
{
    causes->own_ns = clock_ns - min_u64(clock_ns, causes->own_clock_ns);
    causes->own_clock_ns = clock_ns;
    causes->own_serial = serial;
}
