/* Where a shard keeps checkpoints: a folder that the user named, or the state folder. */
#pragma once

#include "psd/store/folder.h"

/* Of more, the shard goes on listing files until it finds them gone. */
#define TOLD_PRUNINGS 16

struct place {
    char path[PATH_MAX];
    bool named;
    const struct log *log;
};

/* The folder that stands for `path` as far as the job with that id goes, and that of its files. */
struct folder place_root(const struct place *place, uint64_t job);
struct folder place_folder(const struct place *place, const char *name, uint64_t job);

/* A job whose folder is ready, and in the state folder kept from pruning. Starts as zeros. */
struct hold {
    uint64_t job;
    int fd;
};

struct prunings {
    uint64_t jobs[TOLD_PRUNINGS];
    unsigned count;
};

/* Makes the job's folder ready, unless it is. In the state folder that first makes room, unless
 * `pruned` is NULL. A folder that the user named is not made again once it has gone. It blocks. */
int place_hold(const struct place *place, struct hold *hold, const char *name, uint64_t job,
               struct prunings *pruned, struct error *error);

/* `finished`: this shard is done with the job, and not only with this hold. */
void place_release(const struct place *place, struct hold *hold, bool finished);
