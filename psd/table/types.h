/* What the calls of shelf.h take and give. */
#pragma once

#include "proto/spec.h"
#include "proto/table.h"

#include <stdatomic.h>

struct cold_store; /* see cold.h */

/* What all shelves of a shard may take. Its job thread moves the limit. A cut is never why a row is
 * refused, and a replica is never why a served one is: that takes the room, and the replica goes.
 */
struct row_memory {
    _Atomic uint64_t used_bytes, limit_bytes;
    _Atomic uint64_t cut_bytes;          /* the part of the first that cuts hold, */
    _Atomic uint64_t served_bytes;       /* and that which neither cuts nor replicas hold */
    _Atomic uint64_t served_limit_bytes; /* if higher, the limit as it would be without replicas */
    _Atomic uint32_t shelf_count;
};

struct shelf_config {
    const Pb__Job *spec; /* checked; read only during the call */
    struct row_memory *memory;
    struct cold_store *cold; /* NULL: a row that does not fit is refused */
    bool of_replica;         /* until shelf_serve() */
};

struct row_lookup {
    uint32_t table;
    uint64_t step; /* that the rows are for: updates of all earlier ones have been made */
    const uint64_t *hashes;
    uint32_t count;
    bool creates; /* a plain table stores the rows that it lacks, as far as they fit */

    /* Gets each row's value. One that is not stored has its initial value, or zeros in a table with
     * admission. */
    float *rows;

    /* Unless NULL, a bit for each hash (bit i % 8 of byte i / 8), which starts clear. Only the rows
     * that may differ from what a lookup gave at step `since` then get their bit, and go end to end
     * into `rows`. */
    uint8_t *changed;
    uint64_t since;
    bool *created; /* unless NULL, gets whether it has stored a row */
};

/* Some gradients of one worker, each of another row. */
struct row_term {
    const uint64_t *hashes;
    const float *gradients;
    uint32_t count;
    float weight;
};

/* One step of one table. A row's gradient is the sum of weight times gradient over the terms that
 * have it, in their order, divided by `total_weight`; where every term's weight is the total, it is
 * the plain sum. The step counts for Adam even if it has no rows. */
struct row_update {
    uint32_t table;
    uint64_t step;
    const union tuning *tuning;
    const struct row_term *terms;
    uint32_t term_count;
    float total_weight;
    const uint8_t *sections; /* a bit for each whose step this is. NULL for all */
};

/* At which a shelf has made an update. */
struct shelf_time {
    uint64_t step;
    uint64_t updates; /* of that table, with this one */
};

struct table_counts {
    uint64_t rows, cold_rows, candidates; /* now, until freed; the first includes the second */
    uint64_t memory_bytes;
    uint64_t looked_up, updated, created, evicted; /* since the shelf was made, as are */
    uint64_t refused;                              /* new rows for which there was no room, */
    uint64_t overflowed; /* and updates that were not finite, and so left their rows as they were */
};

/* A record is this, and then `floats` floats: the value, and after it the optimizer's state. */
struct row_record {
    uint64_t hash;
    uint32_t step; /* of its last change */
    uint32_t uses; /* steps that brought it a gradient; it stops counting at some point */
};

/* Records of one table, end to end and in no order. Candidates for admission have no floats. */
struct row_block {
    uint32_t table, count, floats;
    uint64_t updates; /* the table's count of steps, for Adam */
    void *records;
};

struct cut_options {
    uint64_t step; /* no update of it or a later one has been made, in sync mode */

    /* Unless 0, the step of an earlier cut of this shelf: rows that have not changed since may be
     * left out. A table with max_rows is always given whole, since it loses rows without a trace.
     */
    uint64_t base;
    bool values_only; /* no state, and no candidates */
};

static inline bool sections_have(const uint8_t *sections, uint32_t section)
{
    return sections[section / 8] >> section % 8 & 1;
}
