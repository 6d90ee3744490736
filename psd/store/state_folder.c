#include "psd/store/state_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/home.h"
#include "proto/job_name.h"

/* Only a folder with this file is pruned. Shards that hold the job share a lock on it. */
#define MARK "prunable"

/* Of a named job that no shard has let go of. */
#define UNFINISHED_MARK "unfinished"
#define UNFINISHED_STAYS_S 86400

static struct part_path mark_path(const char *folder, const char *mark)
{
    struct part_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, mark);
    return path;
}

int state_folder_prepare(const char *root, struct error *error)
{
    /* A full disk must not keep a job from recovering. */
    if (make_private_folder(root, error) < 0)
        return errno == ENOSPC || errno == EDQUOT ? 0 : -1;
    if (access(root, W_OK | X_OK) < 0)
        return error_set(error, "cannot write in the folder %s: %s", root, strerror(errno));
    return 0;
}

/* ---- Looking */

struct stored_job {
    uint64_t id, written_ns, size_bytes;
    bool trained;
    char name[MAX_JOB_NAME_BYTES + 1];
};

struct stored_jobs {
    struct stored_job *items; /* newest first */
    size_t count;
};

static int measure_file(void *context, const char *path, struct part part, const char *rest,
                        struct error *error UNUSED)
{
    struct stored_job *job = context;
    struct stat status;
    if (stat(path, &status) < 0)
        return 0;
    job->size_bytes += (uint64_t)status.st_size;
    job->written_ns = max_u64(job->written_ns, (uint64_t)status.st_mtim.tv_sec * 1000000000 +
                                                   (uint64_t)status.st_mtim.tv_nsec);
    job->trained |= part.point.step > 0 && !*rest;
    return 0;
}

/* The default job comes first, so any other name has the last word. */
static int measure_name(void *context, const char *name, const char *folder, struct error *error)
{
    struct stored_job *job = context;
    snprintf(job->name, sizeof job->name, "%s", name);
    return folder_visit(folder, measure_file, job, error);
}

static int newest_first(const void *left, const void *right)
{
    const struct stored_job *a = left, *b = right;
    return (a->written_ns < b->written_ns) - (a->written_ns > b->written_ns);
}

static uint64_t job_from_name(const char *name)
{
    uint64_t job = strncmp(name, "job-", 4) == 0 ? strtoull(name + 4, NULL, 16) : 0;
    struct folder ours = folder_of_id("", job);
    return strcmp(name, ours.path + 1) == 0 ? job : 0;
}

/* The caller frees the items. A job that is pruned meanwhile looks empty. */
static int list_jobs(const char *root, struct stored_jobs *jobs, struct error *error)
{
    struct dirent **entries;
    *jobs = (struct stored_jobs){0};
    int count = scandir(root, &entries, NULL, NULL);
    if (count < 0 && errno == ENOENT)
        return 0;
    if (count < 0)
        return error_set(error, "cannot read the folder %s: %s", root, strerror(errno));
    jobs->items = calloc((size_t)count + 1, sizeof *jobs->items);
    for (int i = 0; i < count; i++) {
        struct stored_job job = {.id = job_from_name(entries[i]->d_name)};
        if (job.id && jobs->items) {
            struct folder folder = folder_of_id(root, job.id);
            folder_visit_names(folder.path, measure_name, &job, error);
            jobs->items[jobs->count++] = job;
        }
        free(entries[i]);
    }
    free(entries);
    if (!jobs->items)
        return error_set(error, "out of memory");
    qsort(jobs->items, jobs->count, sizeof *jobs->items, newest_first);
    return 0;
}

int state_folder_scan(const char *root, const struct scan *scan, struct error *error)
{
    struct stored_jobs jobs;
    int result = list_jobs(root, &jobs, error);
    for (size_t i = jobs.count; result == 0 && i-- > 0;) {
        struct folder folder = folder_of_id(root, jobs.items[i].id);
        if (checkpoint_scan(folder.path, scan, error) < 0 &&
            (access(folder.path, F_OK) == 0 || errno != ENOENT))
            result = -1;
    }
    free(jobs.items);
    return result;
}

uint64_t state_folder_newest(const char *root, const char *name)
{
    struct stored_jobs jobs;
    struct error ignored;
    uint64_t job = 0;
    list_jobs(root, &jobs, &ignored);
    for (size_t i = 0; i < jobs.count && !job; i++)
        job = strcmp(jobs.items[i].name, name) == 0 ? jobs.items[i].id : 0;
    free(jobs.items);
    return job;
}

/* ---- Holding and pruning. On a file system without locks, being among the newest has to do. */

/* Only the shard that makes the folder marks it, so one whose mark was taken away stays. */
static int open_mark(const char *root, const char *folder, struct error *error)
{
    struct part_path mark = mark_path(folder, MARK);
    if (make_private_folder(root, error) < 0)
        return -1;
    bool made = mkdir(folder, 0700) == 0;
    if (made ? sync_folder(root) < 0 : errno != EEXIST)
        return error_set(error, "cannot make the folder %s: %s", folder, strerror(errno));
    int fd = open(mark.text, O_RDWR | O_CLOEXEC | (made ? O_CREAT : 0), 0600);
    if (fd < 0 && errno == ENOENT)
        fd = open(folder, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        error_format(error, "cannot write %s: %s", mark.text, strerror(errno));
    if (fd < 0 && made)
        rmdir(folder);
    return fd;
}

int state_folder_hold(const char *root, const char *name, uint64_t job, struct error *error)
{
    struct folder folder = folder_of_id(root, job);
    int fd = open_mark(root, folder.path, error);
    struct stat status;
    if (fd >= 0 && flock(fd, LOCK_SH) == 0 && fstat(fd, &status) == 0 && status.st_nlink == 0) {
        close(fd); /* another shard pruned it just now */
        fd = open_mark(root, folder.path, error);
        flock(fd, LOCK_SH);
    }
    if (fd >= 0 && !job_name_is_default(name))
        mknod(mark_path(folder.path, UNFINISHED_MARK).text, S_IFREG | 0600, 0);
    return fd;
}

void state_folder_release(const char *root, uint64_t job, int fd)
{
    unlink(mark_path(folder_of_id(root, job).path, UNFINISHED_MARK).text);
    close(fd);
}

static int delete_file(void *context UNUSED, const char *path, struct part part UNUSED,
                       const char *rest UNUSED, struct error *error)
{
    return folder_remove_file(path, error);
}

static int delete_name(void *context UNUSED, const char *name, const char *folder,
                       struct error *error)
{
    if (folder_visit(folder, delete_file, NULL, error) < 0)
        return -1;
    if (!job_name_is_default(name) && rmdir(folder) == 0)
        rmdir(dirname(strdupa(folder)));
    return 0;
}

struct quota {
    uint64_t trained, untrained, size_bytes;
};

static bool stays(struct quota *used, const struct stored_job *job)
{
    bool newest = job->trained && used->trained == 0;
    bool fits = used->size_bytes + job->size_bytes <= KEPT_GIB * GIB &&
                (job->trained ? used->trained < KEPT_JOBS : used->untrained < KEPT_UNTRAINED_JOBS);
    if (!newest && !fits)
        return false;
    *(job->trained ? &used->trained : &used->untrained) += 1;
    used->size_bytes += job->size_bytes;
    return true;
}

/* Returns whether it did. */
static bool prune_job(const char *folder, const struct stored_job *job, struct quota *used,
                      const struct log *log)
{
    struct part_path mark = mark_path(folder, MARK);
    int fd = open(mark.text, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return false;
    bool held = flock(fd, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK;
    struct part_path unfinished = mark_path(folder, UNFINISHED_MARK);
    held |= access(unfinished.text, F_OK) == 0 &&
            (uint64_t)time(NULL) < job->written_ns / 1000000000 + UNFINISHED_STAYS_S;
    bool goes = !held && !stays(used, job);
    struct error error;
    if (goes && (folder_visit_names(folder, delete_name, NULL, &error) < 0 ||
                 folder_remove_file(unfinished.text, &error) < 0 ||
                 folder_remove_file(mark.text, &error) < 0)) {
        log_warning(log, "%s", error.text);
        goes = false;
    }
    if (goes)
        rmdir(folder); /* unless the user has put something there */
    close(fd);
    if (goes)
        rmdir(folder); /* NFS keeps a deleted file for as long as it is open */
    return goes;
}

void state_folder_prune(const char *root, const struct log *log,
                        void (*pruned)(void *context, uint64_t job), void *context)
{
    struct stored_jobs jobs;
    struct error error;
    struct quota used = {0};
    if (list_jobs(root, &jobs, &error) < 0)
        log_warning(log, "%s", error.text);
    for (const struct stored_job *job = jobs.items; job < jobs.items + jobs.count; job++) {
        struct folder folder = folder_of_id(root, job->id);
        if (!prune_job(folder.path, job, &used, log))
            continue;
        log_info(log,
                 "pruned the checkpoints in %s (%.1f MiB): the state folder keeps the %d newest "
                 "jobs, within %d GiB",
                 folder.path, (double)job->size_bytes / MIB, KEPT_JOBS, KEPT_GIB);
        pruned(context, job->id);
    }
    free(jobs.items);
}

void state_folder_keep(const char *folder)
{
    struct part_path mark = mark_path(folder, MARK);
    struct stat status;
    if (stat(mark.text, &status) == 0 && status.st_size == 0)
        unlink(mark.text);
}
