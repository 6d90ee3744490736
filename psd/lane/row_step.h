/* The gradients of rows in a lane's open step. A worker's wait apart until its push of the lane's
 * first anchor counts, so that none counts unless all have come. They are applied as that chunk is.
 */
#pragma once

#include <sys/queue.h>

#include "psd/lane/feed.h"
#include "psd/table/shelf.h"

/* One RowPush. */
struct staged_rows {
    STAILQ_ENTRY(staged_rows) link;
    uint32_t worker, table, order;
    union tuning tuning;
    struct row_term term;
    void *block; /* of the hashes and gradients, or NULL if they lie in the worker's arena */
};

STAILQ_HEAD(staged_list, staged_rows);

/* A worker's, of one step. */
struct row_stage {
    struct staged_list parcels;
    uint64_t step, bytes;
};

/* The user fills the first group. */
struct row_step {
    const struct holdings *holdings;
    struct shelf *shelf; /* NULL without tables */
    struct feeder *feeder;

    struct staged_rows **counted;
    struct row_term *terms;
    uint32_t count, room;
};

void row_step_free(struct row_step *step);

/* The first also makes an empty stage of zeros. */
void row_stage_clear(struct row_stage *stage);
void row_stage_add(struct row_stage *stage, struct staged_rows *parcel, uint64_t step,
                   size_t bytes);

/* The worker's push of the anchor counts. Returns false when out of memory, with nothing taken. */
bool row_step_count(struct row_step *step, struct row_stage *stage, uint64_t number, float weight);

/* Applies what counts. */
void row_step_close(struct row_step *step, uint64_t number, float total_weight);

/* The worker's arena is about to go away. */
void row_step_release(struct row_step *step, uint32_t worker);
