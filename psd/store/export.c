#include "psd/store/export.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/safetensors.h"
#include "proto/job_name.h"
#include "psd/store/row_file.h"
#include "psd/store/state_folder.h"

/* A name that starts with a dot marks a wrapper's bookkeeping, which no model would load. */
static bool is_exported(const Pb__Variable *variable)
{
    return variable->name[0] != '.' && (variable->kind != VARIABLE_HELD || variable->stored);
}

struct table_names {
    char keys[MAX_NAME_BYTES + 1], rows[MAX_NAME_BYTES + 1];
};

/* The keys of all tables come first, where they are aligned, and then their rows. */
static int describe_tables(struct stored_tensor *stored, struct table_names *names,
                           const Pb__Job *spec, struct sorter *rows, struct error *error)
{
    for (uint32_t i = 0; i < spec->n_tables; i++) {
        const Pb__Table *table = spec->tables[i];
        uint64_t count = 0;
        if (sorter_count(rows, i, &count, error) < 0)
            return -1;
        snprintf(names[i].keys, sizeof names->keys, "%s.keys", table->name);
        snprintf(names[i].rows, sizeof names->rows, "%s.rows", table->name);
        stored[i] = (struct stored_tensor){names[i].keys, DTYPE_I64, 1, .shape = {(int64_t)count}};
        stored[spec->n_tables + i] = (struct stored_tensor){
            names[i].rows, DTYPE_F32, 2, .shape = {(int64_t)count, table->width}};
    }
    return 0;
}

static int write_tables(struct atomic_file *file, const Pb__Job *spec, struct sorter *rows,
                        struct error *error)
{
    int result = 0;
    for (uint32_t i = 0; i < spec->n_tables && result == 0; i++)
        result = sorter_write_keys(rows, i, file, error);
    for (uint32_t i = 0; i < spec->n_tables && result == 0; i++)
        result = sorter_write_rows(rows, i, file, error);
    return result;
}

static int write_header(struct atomic_file *file, const struct tensors *tensors,
                        struct sorter *rows, struct error *error)
{
    const Pb__Job *spec = tensors->job.spec;
    size_t count = 2 * spec->n_tables;
    struct stored_tensor *stored = calloc(count + spec->n_variables + 1, sizeof *stored);
    struct table_names *names = calloc(spec->n_tables + 1, sizeof *names);
    if (!stored || !names ? error_set(error, "out of memory")
                          : describe_tables(stored, names, spec, rows, error) < 0) {
        free(stored);
        free(names);
        return -1;
    }
    for (size_t i = 0; i < spec->n_variables; i++) {
        const Pb__Variable *variable = spec->variables[i];
        if (!is_exported(variable))
            continue;
        struct stored_tensor *tensor = &stored[count++];
        *tensor = (struct stored_tensor){variable->name, DTYPE_F32, .rank = (int)variable->n_shape};
        for (size_t d = 0; d < variable->n_shape; d++)
            tensor->shape[d] = (int64_t)variable->shape[d];
    }
    char step[24];
    snprintf(step, sizeof step, "%" PRIu64, tensors->part.point.step);
    /* Hugging Face's loaders ask for "format". */
    const struct metadata metadata[] = {{"format", "pt"}, {"step", step}, {0}};
    int result = safetensors_write_header(file, stored, count, metadata, error);
    free(stored);
    free(names);
    return result;
}

int checkpoint_export(const char *path, struct tensors *const *parts, uint32_t count,
                      struct sorter *rows, struct error *error)
{
    if (count == 0)
        return error_set(error, "there is nothing to export");
    for (uint32_t i = 0; i < count; i++) {
        if (!part_equal(parts[i]->part, part_at(parts[0]->part.point, i, count)))
            return error_set(error, "shard %" PRIu32 " holds another step or job than shard 0", i);
        if (!tensors_fit_together(parts[0], parts[i]))
            return error_set(error, "shard %" PRIu32 " holds another upload than shard 0", i);
        if (spec_compare_model(parts[0]->job.spec, parts[i]->job.spec, error) < 0)
            return error_wrap(error, "shard %" PRIu32 " holds another model than shard 0", i);
    }

    const struct layout *layout = &parts[0]->layout;
    struct atomic_file *file = atomic_file_open(path, error);
    int result = file ? write_header(file, parts[0], rows, error) : -1;
    if (result == 0)
        result = write_tables(file, parts[0]->job.spec, rows, error);
    for (uint32_t i = 0; i < layout->chunk_count && result == 0; i++) {
        const struct chunk *chunk = &layout->chunks[i];
        if (is_exported(parts[0]->job.spec->variables[chunk->variable]))
            result = atomic_file_write(file, parts[chunk->shard]->arrays[0] + chunk->shard_offset,
                                       chunk->count * sizeof(float), error);
    }
    if (result == 0)
        return atomic_file_commit(file, error);
    atomic_file_discard(file);
    return -1;
}

struct find {
    struct part part;
    const char *folder;
};

struct finds {
    struct find *items;
    size_t count, capacity;
    const char *folder;     /* being scanned */
    struct folder *folders; /* where the job's files lie in each of those that were given */
    bool out_of_memory;
};

static void add_find(void *context, const char *name UNUSED, struct part part,
                     const void *spec UNUSED, size_t size UNUSED)
{
    struct finds *finds = context;
    if (finds->count == finds->capacity) {
        size_t capacity = 2 * finds->capacity + 16;
        struct find *items = reallocarray(finds->items, capacity, sizeof *items);
        if (!items) {
            finds->out_of_memory = true;
            return;
        }
        finds->items = items;
        finds->capacity = capacity;
    }
    finds->items[finds->count++] = (struct find){part, finds->folder};
}

/* Newest first; the files of one checkpoint compare equal. */
static int compare_finds(const void *left, const void *right)
{
    const struct part *a = &((const struct find *)left)->part;
    const struct part *b = &((const struct find *)right)->part;
    if (!point_equal(a->point, b->point))
        return point_before(a->point, b->point) ? 1 : -1;
    return (a->count > b->count) - (a->count < b->count);
}

static int find_files(struct finds *finds, const char *const *roots, size_t root_count,
                      const struct scan *scan, struct error *error)
{
    finds->folders = calloc(root_count + 1, sizeof *finds->folders);
    if (!finds->folders)
        return error_set(error, "out of memory");
    for (size_t i = 0; i < root_count; i++) {
        size_t before = finds->count;
        finds->folders[i] = folder_of_name(roots[i], scan->name);
        finds->folder = finds->folders[i].path;
        if (checkpoint_scan(roots[i], scan, error) < 0)
            return -1;
        uint64_t job = finds->count == before ? state_folder_newest(roots[i], scan->name) : 0;
        if (!job)
            continue;
        struct folder newest = folder_of_id(roots[i], job);
        finds->folders[i] = folder_of_name(newest.path, scan->name);
        log_info(scan->log, "taking the newest job there, %s", newest.path);
        if (checkpoint_scan(newest.path, scan, error) < 0)
            return -1;
    }
    if (finds->out_of_memory)
        return error_set(error, "out of memory");
    if (finds->count == 0)
        return error_set(error,
                         "found no checkpoint of the job '%s'; name the folders that psd had as "
                         "--checkpoint-dir, and any other job with --job",
                         scan->name);
    const struct find *first = finds->items;
    for (const struct find *other = first; other < first + finds->count; other++) {
        if (other->part.point.job != first->part.point.job)
            return error_set(error,
                             "%s holds job %016" PRIx64 " and %s holds job %016" PRIx64
                             "; name only the folders of one job",
                             first->folder, first->part.point.job, other->folder,
                             other->part.point.job);
    }
    qsort(finds->items, finds->count, sizeof *finds->items, compare_finds);
    return 0;
}

/* One checkpoint, as far as it has been read. A part may have several files among these, or none.
 */
struct contents {
    const struct find *files;
    size_t file_count;
    struct tensors *parts[MAX_SHARDS];
    struct sorter *rows;
    bool rows_lost; /* the sorter has failed, which no other copy cures */
};

static enum part_state sort_rows(struct contents *contents, const struct find *file, uint64_t step,
                                 struct error *error)
{
    struct row_reading *reading = row_reading_create(file->part, step, true);
    if (!reading) {
        error_format(error, "out of memory");
        return PART_UNREADABLE;
    }
    enum part_state state = PART_GOOD;
    while (state == PART_GOOD && !row_reading_is_over(reading)) {
        state = row_file_read(file->folder, reading, error);
        contents->rows_lost =
            state == PART_GOOD && sorter_add(contents->rows, &reading->block, error) < 0;
        state = contents->rows_lost ? PART_UNREADABLE : state;
    }
    row_reading_destroy(reading);
    return state;
}

/* Rows that came before the damage in a copy are harmless, since the next copy replaces them. */
static enum part_state read_copy(struct contents *contents, const struct find *file,
                                 struct part wanted, const char *path, struct error *error)
{
    struct tensors **part = &contents->parts[wanted.index];
    enum part_state state = checkpoint_read(file->folder, file->part, UINT64_MAX, part, error);
    if (state != PART_GOOD)
        return state;
    (*part)->part = wanted;
    const Pb__Job *spec = (*part)->job.spec;
    if (!tensors_fit_together(contents->parts[0], *part)) {
        error_format(error, "its files are of different uploads");
        state = PART_GONE;
    } else if (spec->n_tables > 0) {
        if (wanted.index == 0) {
            sorter_destroy(contents->rows);
            contents->rows = sorter_create(spec, path, SORTER_RUN_BYTES, error);
        }
        state =
            contents->rows ? sort_rows(contents, file, wanted.point.step, error) : PART_UNREADABLE;
    }
    if (state != PART_GOOD) {
        tensors_destroy(*part);
        *part = NULL;
    }
    return state;
}

/* A copy that cannot be read counts only if no other is good. */
static enum part_state read_part(struct contents *contents, struct part wanted, const char *path,
                                 struct error *error)
{
    enum part_state worst = PART_GONE;
    error_format(
        error, "the file of shard %" PRIu32 " of %" PRIu32 " is missing; name every shard's folder",
        wanted.index, wanted.count);
    for (size_t i = 0; i < contents->file_count && !contents->rows_lost; i++) {
        if (!part_serves(contents->files[i].part, wanted))
            continue;
        struct error failure;
        enum part_state state = read_copy(contents, &contents->files[i], wanted, path, &failure);
        if (state == PART_GOOD)
            return state;
        if (worst != PART_UNREADABLE || contents->rows_lost) {
            worst = state;
            *error = failure;
        }
    }
    return worst;
}

/* Reads the checkpoint of the first file. */
static enum part_state read_parts(struct contents *contents, const char *path, struct error *error)
{
    enum part_state state = PART_GOOD;
    struct part wanted = contents->files->part;
    for (wanted.index = 0; wanted.index < wanted.count && state == PART_GOOD; wanted.index++)
        state = read_part(contents, wanted, path, error);
    if (state != PART_GOOD)
        error_prepend(error, "step %" PRIu64, wanted.point.step);
    return state;
}

static int export_newest(const char *path, const struct finds *finds, uint64_t step,
                         const struct log *log, struct point *point, struct error *error)
{
    error_format(error, "none is of step %" PRIu64 "; the files' names give their steps", step);
    for (size_t first = 0, end = 0; first < finds->count; first = end) {
        const struct find *files = &finds->items[first];
        while (end < finds->count && compare_finds(files, &finds->items[end]) == 0)
            end++;
        if (step != EXPORT_NEWEST && files->part.point.step != step)
            continue;
        struct contents contents = {files, .file_count = finds->count - first};
        enum part_state state = read_parts(&contents, path, error);
        int result = state == PART_GOOD ? checkpoint_export(path, contents.parts, files->part.count,
                                                            contents.rows, error)
                                        : -1;
        for (uint32_t i = 0; i < files->part.count; i++)
            tensors_destroy(contents.parts[i]);
        sorter_destroy(contents.rows);
        if (state == PART_GOOD || state == PART_UNREADABLE) {
            *point = files->part.point;
            return result;
        }
        if (end < finds->count && step == EXPORT_NEWEST)
            log_warning(log, "skipping %s", error->text);
    }
    return error_wrap(error,
                      step == EXPORT_NEWEST ? "no checkpoint is whole" : "no checkpoint fits");
}

int checkpoint_export_folders(const char *path, const char *const *folders, size_t folder_count,
                              const char *job, uint64_t step, const struct log *log,
                              struct point *point, struct error *error)
{
    struct finds finds = {0};
    int result = find_files(&finds, folders, folder_count,
                            &(struct scan){log, add_find, &finds, .name = job}, error);
    if (result == 0)
        result = export_newest(path, &finds, step, log, point, error);
    free(finds.items);
    free(finds.folders);
    return result;
}
