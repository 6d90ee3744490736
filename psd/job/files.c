#include "psd/job/files.h"

#include <inttypes.h>
#include <stdlib.h>

struct save {
    struct save *next;
    struct snapshot *snapshot;
    uint64_t ticket;
};

static const char *address_of_copy(const struct job_env *env)
{
    const Pb__Member *copy =
        env->route ? charter_member(env->route, env->route->jobs[0]->parts[env->index]->copy)
                   : NULL;
    return copy ? copy->address : NULL;
}

uint64_t files_ticket(const struct files *files, bool of_load)
{
    if (of_load)
        return files->loading ? files->load_ticket : UINT64_MAX;
    return files->saves ? files->saves->ticket : UINT64_MAX;
}

bool files_save(struct files *files, struct snapshot *snapshot)
{
    struct save **link = &files->saves;
    while (*link)
        link = &(*link)->next;
    *link = calloc(1, sizeof **link);
    if (!*link)
        return false;
    (*link)->snapshot = snapshot;
    (*link)->ticket = catalog_draw_ticket(files->catalog);
    files->env->config->disk->save(files->env->config->disk, files->env->name, snapshot->tensors,
                                   snapshot->rows ? &snapshot->rows->file : NULL,
                                   address_of_copy(files->env));
    return true;
}

static struct snapshot *take_oldest(struct files *files)
{
    struct save save = *files->saves;
    free(files->saves);
    files->saves = save.next;
    return save.snapshot;
}

struct snapshot *files_saved(struct files *files, const char *failure)
{
    struct snapshot *snapshot = take_oldest(files);
    const struct tensors *tensors = snapshot->tensors;
    struct part part = tensors->part;
    part.model = spec_fingerprint(tensors->job.spec);
    part.upload = tensors->job.spec->upload;
    if (snapshot->rows)
        chains_note_saved(files->chains, part.point, &snapshot->rows->file.chain, failure != NULL);
    if (!failure)
        catalog_add(files->catalog, part, tensors->job.bytes, tensors->job.size);
    if (!failure && !part.initial)
        log_info(files->env->log, "wrote the checkpoint of step %" PRIu64, part.point.step);
    return snapshot;
}

void files_load(struct files *files, struct session *loader, struct part wanted)
{
    const struct job_env *env = files->env;
    const struct part *file = catalog_serving(files->catalog, wanted);
    files->loading = true;
    files->load_ticket = catalog_draw_ticket(files->catalog);
    files->loading_part = file ? *file : wanted;
    files->loader = loader;
    uint64_t room_bytes =
        env->budget->max_bytes - env->budget->job_bytes + files->generation->memory_bytes;
    const Pb__Job *resumed = files->generation->pending.spec;
    struct row_load rows = {0};
    if (resumed && files->generation->shelves)
        rows = (struct row_load){files->generation->shelves, spec_fingerprint(resumed),
                                 wanted.point.step};
    env->config->disk->load(env->config->disk, env->name, files->loading_part, room_bytes,
                            resumed != NULL, rows);
}

static void note_failure(struct files *files, struct part file, const char *failure, bool lasting)
{
    if (failure)
        log_error(files->env->log, "%s%s", failure, lasting ? "; skipping this checkpoint" : "");
    if (failure && lasting)
        catalog_forget(files->catalog, file);
}

struct session *files_loaded(struct files *files, const char *failure, bool lasting)
{
    struct session *loader = files->loader;
    files->loading = false;
    files->loader = NULL;
    error_format(&files->read_failure, "%s", failure && !lasting ? failure : "");
    note_failure(files, files->loading_part, failure, lasting);
    return loader;
}

void files_read_rows(struct files *files, struct row_reading *reading)
{
    files->row_reads++;
    reading->asker = files;
    files->env->config->disk->read_rows(files->env->config->disk, files->env->name, reading);
}

void files_note_read(struct files *files, struct part file, const char *failure, bool lasting)
{
    files->row_reads--;
    note_failure(files, file, failure, lasting);
}

void files_forget_session(struct files *files, const struct session *session)
{
    if (files->loader == session)
        files->loader = NULL;
}

void files_free(struct files *files)
{
    while (files->saves)
        snapshot_release(take_oldest(files));
}
