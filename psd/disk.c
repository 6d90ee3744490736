#include "psd/disk.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "proto/base/home.h"
#include "psd/store/state_folder.h"

/* Of more, the shard goes on listing files until it finds them gone. */
#define TOLD_PRUNINGS 16

struct disk_task {
    uv_work_t work;
    struct disk *disk;
    struct disk_task *next;
    enum task_kind {
        TASK_SAVE,
        TASK_LOAD,
        TASK_REMOVE,
        TASK_SET_ASIDE,
        TASK_KEEP,
    } kind;
    struct part part;
    const struct tensors *saved;
    struct tensors *loaded;
    bool failed, lasting;
    uint64_t pruned[TOLD_PRUNINGS];
    unsigned pruned_count;
    struct error error;
};

static void note_pruned(void *context, uint64_t job)
{
    struct disk_task *task = context;
    if (task->pruned_count < TOLD_PRUNINGS)
        task->pruned[task->pruned_count++] = job;
}

/* In the state folder, a job's first file makes room by pruning. */
static int hold_job(struct disk_task *task)
{
    struct disk *disk = task->disk;
    uint64_t job = task->part.point.job;
    struct job_folder folder = job_folder(disk->folder, job);
    if (disk->requests.named || (disk->held_job == job && access(folder.path, F_OK) == 0))
        return 0;
    if (disk->held_job)
        close(disk->hold_fd);
    disk->hold_fd = state_folder_hold(disk->folder, job, &task->error);
    disk->held_job = disk->hold_fd < 0 ? 0 : job;
    if (task->kind == TASK_SAVE)
        state_folder_prune(disk->folder, disk->log, note_pruned, task);
    return disk->held_job ? checkpoint_prepare(folder.path, disk->index, &task->error) : -1;
}

static void run_task(uv_work_t *work)
{
    struct disk_task *task = (struct disk_task *)work;
    const struct disk *disk = task->disk;
    struct job_folder own = job_folder(disk->folder, task->part.point.job);
    const char *folder = disk->requests.named ? disk->folder : own.path;
    enum part_state state = PART_GOOD;
    switch (task->kind) {
    case TASK_SAVE:
        task->failed =
            hold_job(task) < 0 || checkpoint_write(folder, task->saved, &task->error) < 0;
        break;
    case TASK_LOAD:
        hold_job(task); /* reading needs no room, so it goes on even if this fails */
        state = checkpoint_read(folder, task->part, disk->max_bytes, &task->loaded, &task->error);
        task->failed = state != PART_GOOD;
        task->lasting = state != PART_UNREADABLE;
        break;
    case TASK_REMOVE:
        task->failed = checkpoint_remove(folder, task->part, &task->error) < 0;
        break;
    case TASK_KEEP:
        state_folder_keep(folder);
        break;
    case TASK_SET_ASIDE:
        task->failed = checkpoint_set_aside(folder, task->part, &task->error) < 0;
        break;
    }
}

static void finish_task(uv_work_t *work, int status UNUSED)
{
    struct disk_task *task = (struct disk_task *)work;
    struct disk *disk = task->disk;
    struct server *server = disk->server;
    const char *failure = task->failed ? task->error.text : NULL;
    disk->first = task->next;
    if (disk->first)
        uv_queue_work(work->loop, &disk->first->work, run_task, finish_task);
    for (unsigned i = 0; i < task->pruned_count; i++)
        shard_forget(server->shard, task->pruned[i]);
    if (task->kind == TASK_SAVE)
        shard_saved(server->shard, task->saved, failure);
    else if (task->kind == TASK_LOAD)
        shard_loaded(server->shard, task->loaded, failure, task->lasting);
    else if (failure)
        log_warning(disk->log, "%s", failure);
    free(task);
    net_leave(&server->net);
}

static void submit(struct shard_disk *requests, struct disk_task wanted)
{
    struct disk *disk = CONTAINER_OF(requests, struct disk, requests);
    struct disk_task *task = malloc(sizeof *task);
    if (!task) {
        /* The shard cannot be answered, and what is on the disk is whole. */
        log_error(disk->log, "out of memory");
        _Exit(EXIT_FAILURE);
    }
    *task = wanted;
    task->disk = disk;
    if (disk->first) {
        disk->last->next = task;
    } else {
        disk->first = task;
        uv_queue_work(&disk->server->net.loop, &task->work, run_task, finish_task);
    }
    disk->last = task;
}

static void save(struct shard_disk *requests, const struct tensors *tensors)
{
    submit(requests,
           (struct disk_task){.kind = TASK_SAVE, .part = tensors->part, .saved = tensors});
}

static void load(struct shard_disk *requests, struct part part)
{
    submit(requests, (struct disk_task){.kind = TASK_LOAD, .part = part});
}

static void remove_part(struct shard_disk *requests, struct part part)
{
    submit(requests, (struct disk_task){.kind = TASK_REMOVE, .part = part});
}

static void set_aside(struct shard_disk *requests, struct part part)
{
    submit(requests, (struct disk_task){.kind = TASK_SET_ASIDE, .part = part});
}

static void keep(struct shard_disk *requests, struct part part)
{
    submit(requests, (struct disk_task){.kind = TASK_KEEP, .part = part});
}

#define ADVICE "give --checkpoint-dir another folder, or 'none'"

int disk_init(struct disk *disk, const char *folder, const struct shard_config *config,
              struct server *server, struct error *error)
{
    *disk = (struct disk){
        .requests = {save, load, remove_part, set_aside, keep, disk->folder, folder != NULL},
        .index = config->index,
        .count = config->count,
        .max_bytes = config->max_bytes,
        .log = config->log,
        .server = server,
    };
    if (!folder && home_folder(HOME_STATE, disk->folder, error) < 0)
        return error_set(error, "%s, or " ADVICE, error->text);
    if (folder && snprintf(disk->folder, sizeof disk->folder, "%s", folder) >= PATH_MAX)
        return error_set(error, "the path of --checkpoint-dir is too long");
    return 0;
}

int disk_open(struct disk *disk, struct error *error)
{
    if (!disk->requests.named) {
        if (state_folder_prepare(disk->folder, error) < 0)
            return error_set(error, "%s; " ADVICE, error->text);
        struct state_scan scan = {disk->index, disk->count, disk->log, shard_found,
                                  disk->server->shard};
        return state_folder_scan(disk->folder, &scan, error);
    }
    if (checkpoint_prepare(disk->folder, disk->index, error) < 0)
        return -1;
    state_folder_keep(disk->folder);
    if (realpath(disk->folder, disk->whole_path))
        disk->requests.folder = disk->whole_path;
    return checkpoint_scan(disk->folder, disk->log, shard_found, disk->server->shard, error);
}
