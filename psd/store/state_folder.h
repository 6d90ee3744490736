/* The user's state folder, where checkpoints go unless psd is given another place. It has a folder
 * of checkpoints for each job. Any number of shards, of any jobs and hosts, may share it. Every
 * call blocks. */
#pragma once

#include "psd/store/folder.h"

/* Of the jobs that no shard holds, the newest stay: so many that have trained, within this size,
 * and so many that have only their initial values. The very newest stays whatever its size. */
#define KEPT_JOBS 5
#define KEPT_GIB 10
#define KEPT_UNTRAINED_JOBS 3

/* Makes the folder if need be, and checks that it can be written. */
int state_folder_prepare(const char *root, struct error *error);

/* checkpoint_scan() of each job's folder, from the oldest to the newest. */
int state_folder_scan(const char *root, const struct scan *scan, struct error *error);

/* The job of that name that last wrote there, or 0. */
uint64_t state_folder_newest(const char *root, const char *name);

/* Makes the job's folder, and keeps it from being pruned until state_folder_release(), which takes
 * the returned descriptor. If the shard dies first, a named job is still kept for a day: its shards
 * may come back with more jobs than pruning leaves. */
int state_folder_hold(const char *root, const char *name, uint64_t job, struct error *error);
void state_folder_release(const char *root, uint64_t job, int fd);

/* Deletes the jobs that are not to stay, and tells the log and `pruned` of each. */
void state_folder_prune(const char *root, const struct log *log,
                        void (*pruned)(void *context, uint64_t job), void *context);

/* If `folder` is a job's, it is never pruned from now on. */
void state_folder_keep(const char *folder);
