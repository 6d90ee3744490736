/* The files of one part of a checkpoint, as they are copied from one shard's folder to another's.
 * Their names follow from numbers, so none can lead out of a folder. */
#pragma once

#include <pthread.h>

#include "psd/store/place.h"

#define BUNDLE_BLOCK_BYTES MIB

/* File i is link i of the chain, and the part's own file is the one after those. */
struct bundle {
    struct part part;
    uint64_t checksum, size_bytes; /* of the part's own file */
    struct row_chain chain;
};

#define NO_FILE UINT32_MAX

struct bundle_room {
    Pb__Deposit deposit;
    Pb__Part part;
    Pb__Point point;
    uint64_t links[3 * MAX_ROW_FILES];
};

Pb__Deposit *bundle_message(const struct bundle *bundle, const char *name,
                            struct bundle_room *room);

/* Also checks the job's name. */
int bundle_from(struct bundle *bundle, const Pb__Deposit *deposit, struct error *error);

uint64_t bundle_file_bytes(const struct bundle *bundle, uint32_t file);

struct block {
    uint64_t offset, checksum;
    size_t size;
    bool zeros; /* and so `bytes` need not travel */
    uint8_t bytes[BUNDLE_BLOCK_BYTES];
};

/* ---- Every call from here on blocks. */

int bundle_describe(struct bundle *bundle, const char *folder, struct part part,
                    struct error *error);

/* Reads the block at `block->offset`. */
int bundle_read(const struct bundle *bundle, const char *folder, uint32_t file, struct block *block,
                struct error *error);

/* A bundle on its way into a folder. The caller sets the first four, and zeros the rest. */
struct intake {
    const struct place *place;
    const char *name;
    struct bundle bundle;
    pthread_rwlock_t *sweeping; /* held for reading by whoever deletes row files there */

    uint32_t wanted;         /* the file whose blocks are to come, or NO_FILE once all are there, */
    uint64_t offset;         /* from here on */
    struct part_file stored; /* then the part's own */
    struct prunings pruned;

    struct folder folder;
    struct hold hold;
    struct atomic_file *file;
    uint32_t rounds;
};

int intake_begin(struct intake *intake, struct error *error);

/* Checks and writes the next block. After a file's last, that has its name. */
int intake_write(struct intake *intake, struct block *block, struct error *error);

/* Whatever the results were. A file that is not whole is discarded. */
void intake_end(struct intake *intake);
