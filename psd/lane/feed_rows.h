/* The rows that one feed has yet to send: first what has happened to them, in its order, and in its
 * pauses the shelf as it was when the feed began. */
#pragma once

#include <sys/queue.h>

#include "proto/channel.h"
#include "proto/table.h"
#include "psd/table/shelf.h"

struct row_news {
    STAILQ_ENTRY(row_news) link;
    uint64_t row_step; /* as in Copy. Unless 0, this only ends that step */
    Pb__CopyRows header;
    union tuning tuning;
    size_t size;
    uint64_t payload[];
};

/* Starts as zeros, but for the first group. */
struct feed_rows {
    const Pb__Job *spec;
    uint8_t sections[TABLE_SECTIONS / 8];
    bool some, all; /* of the lane's sections */

    bool begun;
    STAILQ_HEAD(, row_news) news;
    struct row_news *leaving;
    struct cut *cut;
    uint64_t cut_step;
    void *room; /* for a block of that */
};

/* From now on it takes news. Without a shelf, the replica has the rows already. These three return
 * false when out of memory. */
bool feed_rows_begin(struct feed_rows *rows, struct shelf *shelf, uint64_t step);
bool feed_rows_add(struct feed_rows *rows, const Pb__CopyRows *header, const struct row_term *term);
bool feed_rows_end_step(struct feed_rows *rows, uint64_t step);

/* Takes the oldest, which lasts until the next call. NULL if there is none. */
const struct row_news *feed_rows_next(struct feed_rows *rows);

/* From `drained`, while there is a cut. */
int feed_rows_send_cut(struct feed_rows *rows, struct channel *channel, struct gather *gather,
                       struct error *error);

void feed_rows_free(struct feed_rows *rows);
