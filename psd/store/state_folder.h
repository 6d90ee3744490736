/* The user's state folder, where checkpoints go unless psd is given another place. It has a folder
 * of checkpoints for each job. Any number of shards, of any jobs and hosts, may share it. Every
 * call blocks. */
#ifndef PSD_CHECKPOINT_STATE_FOLDER_H
#define PSD_CHECKPOINT_STATE_FOLDER_H

#include "psd/store/checkpoint.h"

/* Of the jobs that no shard holds, the newest stay: so many that have trained, within this size,
 * and so many that have only their initial values. The very newest stays whatever its size. */
#define KEPT_JOBS 5
#define KEPT_GIB 10
#define KEPT_UNTRAINED_JOBS 3

struct job_folder {
    char path[PATH_MAX];
};

struct job_folder job_folder(const char *root, uint64_t job);

/* Makes the folder if need be, and checks that it can be written. */
int state_folder_prepare(const char *root, struct error *error);

struct state_scan {
    uint32_t index, count; /* other files belong to other shards, and perhaps to other sets */
    const struct log *log;
    checkpoint_found_fn found;
    void *context;
};

/* As checkpoint_scan(), from the oldest job to the newest. A file that cannot be read is found with
 * only what its name says, so that it holds up its own job and no other. */
int state_folder_scan(const char *root, const struct state_scan *scan, struct error *error);

/* The job that last wrote there, or 0. */
uint64_t state_folder_newest(const char *root);

/* Makes the job's folder, and keeps it from being pruned until the returned descriptor is closed.
 */
int state_folder_hold(const char *root, uint64_t job, struct error *error);

/* Deletes the jobs that are not to stay, and tells the log and `pruned` of each. */
void state_folder_prune(const char *root, const struct log *log,
                        void (*pruned)(void *context, uint64_t job), void *context);

/* If `folder` is a job's, it is never pruned from now on. */
void state_folder_keep(const char *folder);

#endif
