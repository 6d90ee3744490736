#include "psd/store/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/job_name.h"
#include "psd/store/row_file.h"

#define NAMES "/jobs"

struct folder folder_of_id(const char *root, uint64_t id)
{
    struct folder folder;
    snprintf(folder.path, sizeof folder.path, "%s/job-%016" PRIx64, root, id);
    return folder;
}

/* A name is one file's name, and never a hidden one's. */
struct folder folder_of_name(const char *root, const char *name)
{
    char escaped[3 * MAX_JOB_NAME_BYTES + 1] = "", *end = escaped;
    for (const char *c = name; *c; c++)
        end += sprintf(end, *c == '/' || *c == '%' || (c == name && *c == '.') ? "%%%02X" : "%c",
                       (unsigned char)*c);
    struct folder folder;
    if (job_name_is_default(name))
        snprintf(folder.path, sizeof folder.path, "%s", root);
    else
        snprintf(folder.path, sizeof folder.path, "%s" NAMES "/%s", root, escaped);
    return folder;
}

/* Returns whether folder_of_name() could have made it. */
static bool unescape(const char *escaped, char name[NAME_MAX + 1])
{
    char *end = name;
    for (const char *c = escaped; *c; c++) {
        bool coded = *c == '%' && c[1] && c[2];
        *end++ = (char)(coded ? strtol((char[]){c[1], c[2], '\0'}, NULL, 16) : *c);
        c += coded ? 2 : 0;
    }
    *end = '\0';
    struct error ignored;
    return job_name_check(name, &ignored) == 0 && !job_name_is_default(name) &&
           strcmp(folder_of_name("", name).path + sizeof NAMES, escaped) == 0;
}

int folder_visit_names(const char *root, name_visit_fn visit, void *context, struct error *error)
{
    struct part_path names;
    snprintf(names.text, sizeof names.text, "%s" NAMES, root);
    int result = visit(context, DEFAULT_JOB, root, error);
    struct dirent **entries = NULL;
    int count = result == 0 ? scandir(names.text, &entries, NULL, alphasort) : 0;
    if (count < 0 && errno != ENOENT && errno != ENOTDIR)
        return error_set(error, "cannot read the folder %s: %s", names.text, strerror(errno));
    for (int i = 0; i < count; i++) {
        char name[NAME_MAX + 1];
        struct stat status;
        if (result == 0 && unescape(entries[i]->d_name, name)) {
            struct folder folder = folder_of_name(root, name);
            if (stat(folder.path, &status) < 0 || S_ISDIR(status.st_mode))
                result = visit(context, name, folder.path, error);
        }
        free(entries[i]);
    }
    free(entries);
    return result;
}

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

/* A part has one writer at a time, whichever shard that is. The parts of another count are shared
 * out among those of this one. */
static int remove_if_temporary(void *context, const char *path, struct part part, const char *rest,
                               struct error *error)
{
    const struct part *next = context;
    bool later =
        part.point.job == next->point.job && part.point.generation > next->point.generation;
    bool left = part.index % next->count == next->index && !later &&
                (fnmatch(".????????" ATOMIC_FILE_SUFFIX, rest, 0) == 0 ||
                 fnmatch(".*.rows.????????" ATOMIC_FILE_SUFFIX, rest, 0) == 0);
    return left ? folder_remove_file(path, error) : 0;
}

void checkpoint_clear(const char *folder, struct part part)
{
    struct error ignored; /* the write will tell */
    folder_visit(folder, remove_if_temporary, &part, &ignored);
}

int checkpoint_prepare(const char *folder, struct error *error)
{
    if (make_folders(folder, error) < 0)
        return -1;
    /* Only an attempt tells whether a network file system lets us write. A full disk must not keep
     * a job from resuming. */
    struct part_path probe = part_path(folder, (struct part){.count = 1});
    struct atomic_file *file = atomic_file_open(probe.text, error);
    if (!file && errno != ENOSPC && errno != EDQUOT)
        return error_set(error, "cannot write in the folder %s: %s", folder, strerror(errno));
    atomic_file_discard(file);
    return 0;
}

struct scan_of_name {
    const struct scan *scan;
    const char *name;
};

static int scan_file(void *context, const char *path, struct part part, const char *rest,
                     struct error *error)
{
    const struct scan *scan = ((const struct scan_of_name *)context)->scan;
    const char *name = ((const struct scan_of_name *)context)->name;
    if (*rest)
        return 0;
    struct part_file file;
    enum part_state state = part_open(&file, path, part, error);
    if (state == PART_GOOD) {
        scan->found(scan->context, name, file.part, file.job, file.job_size);
        part_close(&file);
    }
    /* A shard that shares the folder may just have removed the file. */
    if (state == PART_GOOD || state == PART_GONE)
        return 0;
    /* One that cannot be read is not damaged, and skipping it would silently lose its steps. */
    if (state == PART_UNREADABLE && !scan->lenient && (scan->name || job_name_is_default(name)))
        return error_set(error, "%s; " UNREADABLE_ADVICE, error->text);
    if (state == PART_LATER_FORMAT && !scan->lenient)
        return -1;
    log_warning(scan->log, "%s%s",
                state == PART_UNREADABLE ? "" : "skipping a checkpoint file: ", error->text);
    if (state == PART_UNREADABLE)
        scan->found(scan->context, name, part, "", 0);
    return 0;
}

static int scan_name(void *context, const char *name, const char *folder, struct error *error)
{
    const struct scan *scan = context;
    if (scan->name && strcmp(name, scan->name) != 0)
        return 0;
    return folder_visit(folder, scan_file, &(struct scan_of_name){scan, name}, error);
}

int checkpoint_scan(const char *root, const struct scan *scan, struct error *error)
{
    return folder_visit_names(root, scan_name, (void *)scan, error);
}

/* ---- Removing */

static bool is_of_same_shard(struct part a, struct part b)
{
    return a.point.job == b.point.job && a.index == b.index && a.count == b.count;
}

struct sweep {
    struct part removed;
    bool replaced; /* by another of its name, so only the row files of that name are looked at */
    struct swept {
        struct part part; /* in its name */
        uint64_t id;
        bool needed;
    } * files;
    size_t count;
};

/* No shard that shares the folder is still about to name one of these. Those that a crash left
 * behind are among them sooner or later. */
static int list_row_file(void *context, const char *path UNUSED, struct part part, const char *rest,
                         struct error *error)
{
    struct sweep *sweep = context;
    struct point removed = sweep->removed.point;
    if (!row_file_id(rest) || part.point.job != removed.job || point_before(removed, part.point) ||
        !(is_of_same_shard(part, sweep->removed) || part.point.generation < removed.generation))
        return 0;
    if (sweep->replaced && !part_equal(part, sweep->removed))
        return 0;
    struct swept *files = reallocarray(sweep->files, sweep->count + 1, sizeof *files);
    if (!files)
        return error_set(error, "psd is out of memory");
    files[sweep->count++] = (struct swept){part, .id = row_file_id(rest)};
    sweep->files = files;
    return 0;
}

static bool is_of_same_chains(struct part a, struct part b)
{
    return is_of_same_shard(a, b) && a.point.generation == b.point.generation;
}

/* A part that cannot be read may name any. */
static int mark_needed(void *context, const char *path, struct part part, const char *rest,
                       struct error *error)
{
    struct sweep *sweep = context;
    struct swept *first = sweep->files, *end = first + sweep->count;
    while (first < end && !is_of_same_chains(first->part, part))
        first++;
    if (*rest || first == end)
        return 0;
    struct part_file file;
    enum part_state state = part_open(&file, path, part, error);
    for (struct swept *swept = first; swept < end; swept++) {
        swept->needed |= (state == PART_UNREADABLE || state == PART_LATER_FORMAT) &&
                         is_of_same_chains(swept->part, part);
        for (uint32_t i = 0; state == PART_GOOD && i < file.chain.count; i++)
            swept->needed |= file.chain.links[i].id == swept->id;
    }
    if (state == PART_GOOD)
        part_close(&file);
    return 0;
}

static int sweep_row_files(const char *folder, struct sweep sweep, struct error *error)
{
    int result = access(folder, R_OK) == 0 ? folder_visit(folder, list_row_file, &sweep, error) : 0;
    if (result == 0 && sweep.count > 0)
        result = folder_visit(folder, mark_needed, &sweep, error);
    for (size_t i = 0; result == 0 && i < sweep.count; i++) {
        const struct swept *file = &sweep.files[i];
        struct row_link link = {.step = file->part.point.step, .id = file->id};
        if (!file->needed)
            result = folder_remove_file(row_file_path(folder, file->part, link).text, error);
    }
    free(sweep.files);
    return result;
}

int checkpoint_remove(const char *folder, struct part part, struct error *error)
{
    if (folder_remove_file(part_path(folder, part).text, error) < 0)
        return -1;
    return sweep_row_files(folder, (struct sweep){.removed = part}, error);
}

void checkpoint_tidy(const char *folder, struct part part)
{
    struct error ignored; /* they go with the part at the latest */
    sweep_row_files(folder, (struct sweep){part, .replaced = true}, &ignored);
}

struct move {
    struct part part;
    const char *aside;
};

static int move_row_file(void *context, const char *path, struct part part, const char *rest,
                         struct error *error)
{
    const struct move *move = context;
    struct row_link link = {.step = part.point.step, .id = row_file_id(rest)};
    if (link.id && is_of_same_shard(part, move->part) &&
        rename(path, row_file_path(move->aside, part, link).text) < 0 && errno != ENOENT)
        return error_set(error, "cannot move %s to %s: %s", path, move->aside, strerror(errno));
    return 0;
}

int checkpoint_set_aside(const char *root, const char *name, struct part part, struct error *error)
{
    struct folder own = folder_of_name(root, name);
    struct folder subfolder = folder_of_name(folder_of_id(root, part.point.job).path, name);
    const char *folder = own.path, *aside = subfolder.path;
    struct part_path from = part_path(folder, part), to = part_path(aside, part);
    if (access(from.text, F_OK) < 0 && errno == ENOENT)
        return 0;
    if (make_folders(aside, error) < 0 ||
        folder_visit(folder, move_row_file, &(struct move){part, aside}, error) < 0)
        return -1;
    if ((rename(from.text, to.text) < 0 && errno != ENOENT) || sync_folder(aside) < 0 ||
        sync_folder(folder) < 0)
        return error_set(error, "cannot move %s to %s: %s", from.text, aside, strerror(errno));
    return 0;
}
