/* A folder of checkpoint files. Only files with our names are ever read, moved or deleted. */
#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "psd/store/checkpoint.h"
#include "psd/store/format.h"

int folder_visit(const char *folder, visit_fn visit, void *context, struct error *error)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, NULL, versionsort), result = 0;
    if (count < 0)
        return error_set(error, "cannot read the folder %s: %s", folder, strerror(errno));
    for (int i = 0; i < count; i++) {
        struct part part;
        const char *rest = part_from_name(entries[i]->d_name, &part);
        if (rest && result == 0) {
            struct part_path path = part_path(folder, part);
            size_t length = strlen(path.text);
            snprintf(path.text + length, sizeof path.text - length, "%s", rest);
            result = visit(context, path.text, part, rest, error);
        }
        free(entries[i]);
    }
    free(entries);
    return result;
}

int folder_remove_file(const char *path, struct error *error)
{
    if (unlink(path) < 0 && errno != ENOENT)
        return error_set(error, "cannot delete %s: %s", path, strerror(errno));
    return 0;
}

static int remove_if_temporary(void *context, const char *path, struct part part, const char *rest,
                               struct error *error)
{
    const uint32_t *index = context;
    bool ours = part.index == *index && fnmatch(".????????" ATOMIC_FILE_SUFFIX, rest, 0) == 0;
    return ours ? folder_remove_file(path, error) : 0;
}

int checkpoint_prepare(const char *folder, uint32_t index, struct error *error)
{
    if (make_folders(folder, error) < 0 ||
        folder_visit(folder, remove_if_temporary, &index, error) < 0)
        return -1;
    /* Only an attempt tells whether a network file system lets us write. A full disk must not keep
     * a job from resuming. */
    struct part_path probe = part_path(folder, (struct part){.index = index, .count = index + 1});
    struct atomic_file *file = atomic_file_open(probe.text, error);
    if (!file && errno != ENOSPC && errno != EDQUOT)
        return error_set(error, "cannot write in the folder %s: %s", folder, strerror(errno));
    atomic_file_discard(file);
    return 0;
}

struct scan {
    const struct log *log;
    checkpoint_found_fn found;
    void *context;
};

static int scan_file(void *context, const char *path, struct part part, const char *rest,
                     struct error *error)
{
    const struct scan *scan = context;
    if (*rest)
        return 0;
    struct part_file file;
    enum part_state state = part_open(&file, path, part, error);
    if (state == PART_GOOD) {
        scan->found(scan->context, file.part, file.job, file.job_size);
        part_close(&file);
        return 0;
    }
    /* A shard that shares the folder may just have removed the file. One that cannot be read is not
     * damaged, and skipping it would silently lose its steps. */
    if (state == PART_UNREADABLE)
        return error_set(error, "%s; " UNREADABLE_ADVICE, error->text);
    if (state == PART_DAMAGED)
        log_warning(scan->log, "skipping a checkpoint file: %s", error->text);
    return state == PART_LATER_FORMAT ? -1 : 0;
}

int checkpoint_scan(const char *folder, const struct log *log, checkpoint_found_fn found,
                    void *context, struct error *error)
{
    return folder_visit(folder, scan_file, &(struct scan){log, found, context}, error);
}

int checkpoint_remove(const char *folder, struct part part, struct error *error)
{
    struct part_path path = part_path(folder, part);
    return folder_remove_file(path.text, error);
}

int checkpoint_set_aside(const char *folder, struct part part, struct error *error)
{
    char aside[PATH_MAX + 32];
    snprintf(aside, sizeof aside, "%s/job-%016" PRIx64, folder, part.point.job);
    struct part_path from = part_path(folder, part), to = part_path(aside, part);
    if (access(from.text, F_OK) < 0 && errno == ENOENT)
        return 0;
    if (make_folders(aside, error) < 0)
        return -1;
    if ((rename(from.text, to.text) < 0 && errno != ENOENT) || sync_folder(aside) < 0 ||
        sync_folder(folder) < 0)
        return error_set(error, "cannot move %s to %s: %s", from.text, aside, strerror(errno));
    return 0;
}
