#include "psd/disk.h"

#include <stdlib.h>

#include "psd/checkpoint/checkpoint.h"

struct disk_task {
    uv_work_t work;
    struct disk *disk;
    struct disk_task *next;
    enum task_kind {
        TASK_SAVE,
        TASK_LOAD,
        TASK_REMOVE,
        TASK_SET_ASIDE,
    } kind;
    struct part part;
    const struct image *saved;
    struct image *loaded;
    bool failed;
    struct error error;
};

static void run_task(uv_work_t *work)
{
    struct disk_task *task = (struct disk_task *)work;
    const char *folder = task->disk->folder;
    switch (task->kind) {
    case TASK_SAVE:
        task->failed = checkpoint_write(folder, task->saved, &task->error) < 0;
        break;
    case TASK_LOAD:
        task->loaded = checkpoint_read(folder, task->part, task->disk->max_bytes, &task->error);
        task->failed = !task->loaded;
        break;
    case TASK_REMOVE:
        task->failed = checkpoint_remove(folder, task->part, &task->error) < 0;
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
    if (task->kind == TASK_SAVE)
        shard_saved(server->shard, task->saved, failure);
    else if (task->kind == TASK_LOAD)
        shard_loaded(server->shard, task->loaded, failure);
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

static void save(struct shard_disk *requests, const struct image *image)
{
    submit(requests, (struct disk_task){.kind = TASK_SAVE, .saved = image});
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

void disk_init(struct disk *disk)
{
    disk->requests = (struct shard_disk){save, load, remove_part, set_aside};
}
