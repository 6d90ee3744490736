/* The files of checkpoints: one safetensors file for each shard's tensors. docs/checkpoints.md
 * gives the format. Several shards may share a folder. Every call blocks, and may run on any
 * thread. */
#ifndef PSD_CHECKPOINT_H
#define PSD_CHECKPOINT_H

#include "proto/base/log.h"
#include "proto/tensors.h"

enum part_state {
    PART_GOOD,
    PART_GONE,
    PART_DAMAGED,
    PART_UNREADABLE, /* this time, which says nothing of what it holds */
    PART_LATER_FORMAT,
};

#define UNREADABLE_ADVICE "if it stays so, move it away to go on from an older checkpoint"

/* Makes the folder if need be, checks that it can be written, and deletes the temporary files that
 * shard `index` left there. */
int checkpoint_prepare(const char *folder, uint32_t index, struct error *error);

/* Gets each file that checkpoint_scan() finds. `job` is the packed Job, valid during the call. */
typedef void (*checkpoint_found_fn)(void *context, struct part part, const void *job,
                                    size_t job_size);

/* Reads only headers and jobs. A damaged file is named in the log, skipped and left where it is. A
 * file that cannot be read, or is of a later format, is an error. */
int checkpoint_scan(const char *folder, const struct log *log, checkpoint_found_fn found,
                    void *context, struct error *error);

/* The file appears whole, or not at all. */
int checkpoint_write(const char *folder, const struct tensors *tensors, struct error *error);

/* Checks the checksum, which covers all that the tensors holds. An error names the file. The part's
 * position is taken from the file. */
enum part_state checkpoint_read(const char *folder, struct part part, uint64_t max_bytes,
                                struct tensors **tensors, struct error *error);

/* In both, a file that is already gone is no error. Setting aside moves the file to a subfolder
 * that is named after its job, and that no scan looks into. */
int checkpoint_remove(const char *folder, struct part part, struct error *error);
int checkpoint_set_aside(const char *folder, struct part part, struct error *error);

/* Writes one safetensors file with each variable's value under its name and shape. `parts` are all
 * the parts of one point, in order. */
int checkpoint_export(const char *path, struct tensors *const *parts, uint32_t count,
                      struct error *error);

/* The same for the newest checkpoint that is whole and undamaged in `folders` taken together. Gives
 * its point. Files of several jobs are an error. A state folder stands for its newest job's. */
int checkpoint_export_folders(const char *path, const char *const *folders, size_t folder_count,
                              const struct log *log, struct point *point, struct error *error);

#endif
