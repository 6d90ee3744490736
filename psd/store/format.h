/* One checkpoint file: its name, and its contents as docs/checkpoints.md describes them. */
#pragma once

#include <limits.h>

#include "proto/base/safetensors.h"
#include "proto/tensors.h"
#include "psd/store/rows.h"

enum part_state {
    PART_GOOD,
    PART_GONE,
    PART_DAMAGED,
    PART_UNREADABLE, /* this time, which says nothing of what it holds */
    PART_LATER_FORMAT,
};

#define UNREADABLE_ADVICE "if it stays so, move it away to go on from an older checkpoint"

struct part_path {
    char text[PATH_MAX + NAME_MAX]; /* one that does not fit is too long for the system, too */
};

struct part_path part_path(const char *folder, struct part part);

/* Reads a part, without its position, from the start of a file's name. Returns the rest of the
 * name, or NULL if it is not ours. */
const char *part_from_name(const char *name, struct part *part);

/* A file whose header and job have been checked. */
struct part_file {
    struct safetensors *tensors;
    struct part part;
    void *job;
    size_t job_size;
    struct row_chain chain;
    uint64_t checksum; /* as its metadata has it */
};

/* Only a good file needs closing. For the others, `error` names the path. A read that fails is
 * tried a few times. */
enum part_state part_open(struct part_file *file, const char *path, struct part part,
                          struct error *error);
void part_close(struct part_file *file);

/* Whether to read again, after a pause. `tries` starts at 0. */
bool part_should_repeat(enum part_state state, int *tries);

/* The file appears whole, or not at all. `chain` names its row files, or is NULL. */
int checkpoint_write(const char *folder, const struct tensors *tensors,
                     const struct row_chain *chain, struct error *error);

/* Checks the checksum, which covers all that the tensors holds. An error names the file. The part's
 * position is taken from the file. */
enum part_state checkpoint_read(const char *folder, struct part part, uint64_t max_bytes,
                                struct tensors **tensors, struct error *error);
