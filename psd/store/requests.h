/* What a shard asks of its checkpoint folder. psd/disk.c and the simulation each provide one. */
#pragma once

#include "proto/channel.h"
#include "proto/tensors.h"
#include "psd/store/rows.h"

/* `name` is the job's. The requests of one job are carried out later, in order. */
struct shard_disk {
    /* Then shard_saved(). Without `rows` the part has none. Unless `copy_to` is NULL, the shard at
     * that address is first given the files too, or the log says why it could not be. */
    void (*save)(struct shard_disk *disk, const char *name, const struct tensors *tensors,
                 struct row_save *rows, const char *copy_to);

    /* Then shard_loaded(). With `resumes`, the job goes on from that file. Its rows go to the
     * shelves of `rows`, if there are any. */
    void (*load)(struct shard_disk *disk, const char *name, struct part part, uint64_t max_bytes,
                 bool resumes, struct row_load rows);

    /* Reads and sifts the next block. Then shard_read_rows(). */
    void (*read_rows)(struct shard_disk *disk, const char *name, struct row_reading *reading);

    /* A row file goes with the last part that names it. */
    void (*remove)(struct shard_disk *disk, const char *name, struct part part);
    void (*set_aside)(struct shard_disk *disk, const char *name, struct part part);

    /* The job with that id no longer runs here, so its files may be pruned; or with `keep`, never.
     */
    void (*release)(struct shard_disk *disk, const char *name, uint64_t id, bool keep);

    const char *folder; /* for workers to name */
    bool named; /* by the user, so any worker resumes from it. Otherwise it only recovers a job */

    /* Takes over a connection whose first frame is a Deposit: another shard's `copy_to` is this
     * one. Then shard_found(), before that shard is answered. May be NULL. */
    void (*deposit)(struct shard_disk *disk, struct channel *channel, const struct frame *frame);

    /* Gives a part's files to the shard at that address, or the log says why it could not. Then
     * shard_passed_on(). Only a member of a set asks for it. `spare` is as in Deposit. */
    void (*pass_on)(struct shard_disk *disk, const char *name, struct part part, const char *to,
                    bool spare);
};
