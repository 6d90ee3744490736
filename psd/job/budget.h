/* What the jobs of one shard share: its memory and its connections. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"
#include "psd/table/shelf.h"

/* The shard fills the first group. */
struct budget {
    uint64_t max_bytes, max_descriptors;
    uint32_t max_connections, lane_count;
    bool rows_yield; /* to other jobs, by going to the cold store */

    /* Has jobs yield their memory, but for the one that holds `held_bytes`. */
    void (*reclaim)(struct budget *budget, const uint64_t *held_bytes);

    uint64_t job_bytes;      /* values, optimizer state and accumulators */
    uint64_t yielding_bytes; /* the part of that in replicas that give way to served rows */
    uint64_t copy_bytes;     /* snapshots beside them, which soon go */
    struct row_memory rows;  /* whose limit is what the rest leaves */
    uint32_t connections;
    uint32_t seats;   /* workers that were promised room for their data connections */
    uint32_t workers; /* attached, and no observers */
    bool had_workers;
};

enum admission {
    ADMITTED,
    ADMITTED_LATER, /* when a copy has gone */
    ADMITTED_ALONE, /* were it not for the other jobs */
    ADMITTED_NEVER,
};

/* Whether a job that holds `held_bytes`, and `row_bytes` of the rows, may hold `bytes` instead. */
enum admission budget_admit(struct budget *budget, const uint64_t *held_bytes, uint64_t row_bytes,
                            double bytes, struct error *refusal);

/* Changes what a job holds. The second is for a replica that gives way to served rows. */
void budget_hold(struct budget *budget, uint64_t *held_bytes, uint64_t bytes);
void budget_hold_yielding(struct budget *budget, uint64_t *held_bytes, uint64_t bytes);

/* Whether those have taken room that the values of such replicas hold. */
bool budget_is_overdrawn(const struct budget *budget);

bool budget_fits_copy(const struct budget *budget, uint64_t bytes);
void budget_count_copy(struct budget *budget, int64_t bytes);

void budget_count_connections(struct budget *budget, int change);
void budget_count_seats(struct budget *budget, int change);
void budget_count_workers(struct budget *budget, int change);

/* How many workers the connections suffice for. The second words the refusal of one more. */
uint32_t budget_max_seats(const struct budget *budget);
void budget_describe_seats(const struct budget *budget, struct error *text);
