/* A checkpoint's rows on their way from the shelves to files, and back. It does no I/O.
 *
 * A part names a chain of row files. The first has every row, and each other those that changed
 * since the one before it. */
#pragma once

#include "proto/point.h"
#include "proto/records.h"
#include "psd/table/shelves.h"

#define MAX_ROW_FILES 64 /* in a chain */

struct row_chain {
    uint32_t count;
    struct row_link {
        uint64_t step; /* of the part that it was written with */
        uint64_t id;   /* random */
        uint64_t size_bytes;
    } links[MAX_ROW_FILES]; /* oldest first */
};

uint64_t row_chain_bytes(const struct row_chain *chain);

/* ---- Out of the shelves */

/* A cut of each of a shard's shelves, for one reader. */
struct cuts {
    uint32_t count, done;
    struct cut *each[MAX_LANES];
};

/* As cut_next(), for one after the other. Closes each at its end. */
int cuts_next(struct cuts *cuts, struct row_block *block, size_t room_bytes, struct error *error);
void cuts_close(struct cuts *cuts);

struct row_save {
    struct cuts cuts;

    /* That the cuts add to. A save adds its file, or fails and empties this if it is broken. */
    struct row_chain chain;
};

/* ---- Out of files */

/* A reader of one part's rows, which come oldest first: a later record replaces an earlier one. */
struct row_reading {
    struct part part;
    uint64_t step;    /* that the part serves for */
    bool values_only; /* no state, and no candidates */
    const void *asker;

    /* Both are the disk's to fill, in the first read. */
    struct packed_spec job;
    struct row_chain chain;

    uint32_t link; /* the file that is being read; chain.count after the last */
    uint64_t offset;
    struct row_block block; /* the last that was read, which may be empty */
    uint64_t room[MAX_RECORDS_BYTES / sizeof(uint64_t)];
};

/* NULL when out of memory. */
struct row_reading *row_reading_create(struct part part, uint64_t step, bool values_only);
void row_reading_destroy(struct row_reading *reading); /* which may be NULL */

static inline bool row_reading_is_over(const struct row_reading *reading)
{
    return reading->job.spec && reading->link == reading->chain.count;
}

/* Whether a block can be of that job. */
bool row_block_fits(const Pb__Job *spec, const struct row_block *block);

/* Takes from a block of the file at `link` what is not part of the checkpoint: rows that have grown
 * too old since, and those of tables that a later file has whole. */
void row_reading_sift(struct row_reading *reading);

/* ---- Into the shelves */

struct row_load {
    struct shelves *shelves;
    uint64_t model; /* spec_fingerprint() of their job. Another's rows are not loaded */
    uint64_t step;  /* that they go on from */
};

/* Gives each lane of one of `shard_count` shards its records of a block that fits the job. */
int rows_shelve(struct shelves *shelves, const Pb__Job *spec, uint32_t shard_count,
                const struct row_block *block, struct error *error);
