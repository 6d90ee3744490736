#include "psd/disk.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/home.h"
#include "psd/store/row_file.h"
#include "psd/store/state_folder.h"

/* Of more, the shard goes on listing files until it finds them gone. */
#define TOLD_PRUNINGS 16

struct disk_task {
    uv_work_t work;
    struct disk_queue *queue;
    struct disk_task *next;
    enum task_kind {
        TASK_SAVE,
        TASK_LOAD,
        TASK_READ_ROWS,
        TASK_REMOVE,
        TASK_SET_ASIDE,
        TASK_RELEASE,
    } kind;
    struct part part;
    const struct tensors *saved;
    struct tensors *loaded;
    struct row_save *saved_rows;
    struct row_load loaded_rows;
    struct row_reading *reading;
    uint64_t max_bytes;
    bool resumes, keep;
    bool failed, lasting;
    uint64_t pruned[TOLD_PRUNINGS];
    unsigned pruned_count;
    struct error error;
};

/* One job's, so that its slow file delays no other job's. */
struct disk_queue {
    struct disk_queue *next;
    struct disk *disk;
    char name[MAX_JOB_NAME_BYTES + 1];
    struct disk_task *first, *last;

    /* The id whose folder is ready, and in the state folder kept from pruning. Only the task that
     * runs touches these. */
    uint64_t held_job;
    int hold_fd;
};

/* ---- In libuv's pool */

static void note_pruned(void *context, uint64_t job)
{
    struct disk_task *task = context;
    if (task->pruned_count < TOLD_PRUNINGS)
        task->pruned[task->pruned_count++] = job;
}

static void release_job(struct disk_queue *queue)
{
    if (queue->held_job && !queue->disk->requests.named)
        state_folder_release(queue->disk->folder, queue->held_job, queue->hold_fd);
    queue->held_job = 0;
}

/* In the state folder, a job's first file makes room by pruning. A folder that the user named is
 * not made again once it has gone. */
static int hold_job(struct disk_task *task, const char *folder)
{
    struct disk_queue *queue = task->queue;
    const struct disk *disk = queue->disk;
    uint64_t job = task->part.point.job;
    if ((queue->held_job == job && access(folder, F_OK) == 0) ||
        (disk->requests.named &&
         (job_name_is_default(queue->name) || access(disk->folder, F_OK) < 0)))
        return 0;
    release_job(queue);
    if (!disk->requests.named) {
        queue->hold_fd = state_folder_hold(disk->folder, queue->name, job, &task->error);
        if (task->kind == TASK_SAVE)
            state_folder_prune(disk->folder, disk->log, note_pruned, task);
        if (queue->hold_fd < 0)
            return -1;
    }
    queue->held_job = job;
    return checkpoint_prepare(folder, disk->index, &task->error);
}

static int write_part(struct disk_task *task, const char *folder)
{
    if (!task->saved_rows)
        return checkpoint_write(folder, task->saved, NULL, &task->error);
    if (checkpoint_write_rows(folder, task->saved, task->saved_rows, &task->error) < 0)
        return -1;
    checkpoint_tidy(folder, task->part);
    return 0;
}

static enum part_state read_part(struct disk_task *task, const char *folder)
{
    enum part_state state =
        checkpoint_read(folder, task->part, task->max_bytes, &task->loaded, &task->error);
    if (state != PART_GOOD || !task->loaded_rows.shelves ||
        spec_fingerprint(task->loaded->job.spec) != task->loaded_rows.model)
        return state;
    state = checkpoint_read_rows(folder, task->part, &task->loaded_rows, &task->error);
    if (state != PART_GOOD) {
        tensors_destroy(task->loaded);
        task->loaded = NULL;
    }
    return state;
}

static void run_task(uv_work_t *work)
{
    struct disk_task *task = (struct disk_task *)work;
    const struct disk *disk = task->queue->disk;
    struct folder of_id = folder_of_id(disk->folder, task->part.point.job);
    const char *root = disk->requests.named ? disk->folder : of_id.path;
    struct folder folder = folder_of_name(root, task->queue->name);
    enum part_state state = PART_GOOD;
    switch (task->kind) {
    case TASK_SAVE:
        task->failed = hold_job(task, folder.path) < 0 || write_part(task, folder.path) < 0;
        break;
    case TASK_LOAD:
    case TASK_READ_ROWS:
        if (task->resumes)
            hold_job(task,
                     folder.path); /* reading needs no room, so it goes on even if this fails */
        state = task->reading ? row_file_read(folder.path, task->reading, &task->error)
                              : read_part(task, folder.path);
        task->failed = state != PART_GOOD;
        task->lasting = state != PART_UNREADABLE;
        break;
    case TASK_REMOVE:
        task->failed = checkpoint_remove(folder.path, task->part, &task->error) < 0;
        break;
    case TASK_RELEASE:
        if (task->keep)
            state_folder_keep(root);
        release_job(task->queue);
        break;
    case TASK_SET_ASIDE:
        task->failed = checkpoint_set_aside(root, task->queue->name, task->part, &task->error) < 0;
        break;
    }
}

/* ---- On the control loop */

static struct disk_queue **find_queue(struct disk *disk, const char *name)
{
    struct disk_queue **link = &disk->queues;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    return link;
}

static void finish_task(uv_work_t *work, int status UNUSED)
{
    struct disk_task *task = (struct disk_task *)work;
    struct disk_queue *queue = task->queue;
    struct disk *disk = queue->disk;
    struct server *server = disk->server;
    const char *failure = task->failed ? task->error.text : NULL;
    queue->first = task->next;
    if (queue->first)
        uv_queue_work(work->loop, &queue->first->work, run_task, finish_task);
    for (unsigned i = 0; i < task->pruned_count; i++)
        shard_forget(server->shard, task->pruned[i]);
    if (task->kind == TASK_SAVE)
        shard_saved(server->shard, queue->name, failure);
    else if (task->kind == TASK_LOAD)
        shard_loaded(server->shard, queue->name, task->loaded, failure, task->lasting);
    else if (task->kind == TASK_READ_ROWS)
        shard_read_rows(server->shard, queue->name, task->reading, failure, task->lasting);
    else if (failure)
        log_warning(disk->log, "%s", failure);
    free(task);
    if (!queue->first && !queue->held_job) {
        *find_queue(disk, queue->name) = queue->next;
        free(queue);
    }
    net_leave(&server->net);
}

static void submit(struct shard_disk *requests, const char *name, struct disk_task wanted)
{
    struct disk *disk = CONTAINER_OF(requests, struct disk, requests);
    struct disk_queue **link = find_queue(disk, name);
    if (!*link && (*link = calloc(1, sizeof **link))) {
        (*link)->disk = disk;
        snprintf((*link)->name, sizeof(*link)->name, "%s", name);
    }
    struct disk_queue *queue = *link;
    struct disk_task *task = queue ? malloc(sizeof *task) : NULL;
    if (!task) {
        /* The shard cannot be answered, and what is on the disk is whole. */
        log_error(disk->log, "out of memory");
        _Exit(EXIT_FAILURE);
    }
    *task = wanted;
    task->queue = queue;
    if (queue->first) {
        queue->last->next = task;
    } else {
        queue->first = task;
        uv_queue_work(&disk->server->net.loop, &task->work, run_task, finish_task);
    }
    queue->last = task;
}

static void save(struct shard_disk *requests, const char *name, const struct tensors *tensors,
                 struct row_save *rows, const char *copy_to UNUSED)
{
    submit(requests, name,
           (struct disk_task){
               .kind = TASK_SAVE, .part = tensors->part, .saved = tensors, .saved_rows = rows});
}

static void load(struct shard_disk *requests, const char *name, struct part part,
                 uint64_t max_bytes, bool resumes, struct row_load rows)
{
    submit(requests, name,
           (struct disk_task){.kind = TASK_LOAD,
                              .part = part,
                              .max_bytes = max_bytes,
                              .resumes = resumes,
                              .loaded_rows = rows});
}

static void read_rows(struct shard_disk *requests, const char *name, struct row_reading *reading)
{
    submit(requests, name,
           (struct disk_task){.kind = TASK_READ_ROWS, .part = reading->part, .reading = reading});
}

static void remove_part(struct shard_disk *requests, const char *name, struct part part)
{
    submit(requests, name, (struct disk_task){.kind = TASK_REMOVE, .part = part});
}

static void set_aside(struct shard_disk *requests, const char *name, struct part part)
{
    submit(requests, name, (struct disk_task){.kind = TASK_SET_ASIDE, .part = part});
}

static void release(struct shard_disk *requests, const char *name, uint64_t id, bool keep)
{
    submit(requests, name,
           (struct disk_task){.kind = TASK_RELEASE, .part.point.job = id, .keep = keep});
}

int disk_init(struct disk *disk, const char *folder, const char *advice,
              const struct shard_config *config, struct server *server, struct error *error)
{
    *disk = (struct disk){
        .requests = {save, load, read_rows, remove_part, set_aside, release, disk->folder,
                     folder != NULL},
        .index = config->index,
        .count = config->count,
        .advice = advice,
        .log = config->log,
        .server = server,
    };
    if (!folder && home_folder(HOME_STATE, disk->folder, error) < 0)
        return error_set(error, "%s; %s", error->text, advice);
    if (folder && snprintf(disk->folder, sizeof disk->folder, "%s", folder) >= PATH_MAX)
        return error_set(error, "the path of --checkpoint-dir is too long");
    return 0;
}

int disk_open(struct disk *disk, struct error *error)
{
    struct scan scan = {disk->log, shard_found, .context = disk->server->shard};
    if (!disk->requests.named) {
        if (state_folder_prepare(disk->folder, error) < 0)
            return error_set(error, "%s; %s", error->text, disk->advice);
        scan.index = disk->index;
        scan.count = disk->count;
        return state_folder_scan(disk->folder, &scan, error);
    }
    if (checkpoint_prepare(disk->folder, disk->index, error) < 0)
        return -1;
    state_folder_keep(disk->folder);
    if (realpath(disk->folder, disk->whole_path))
        disk->requests.folder = disk->whole_path;
    return checkpoint_scan(disk->folder, &scan, error);
}

void disk_close(struct disk *disk)
{
    for (struct disk_queue *queue; (queue = disk->queues);) {
        if (queue->first) {
            uv_run(&disk->server->net.loop, UV_RUN_ONCE);
            continue;
        }
        release_job(queue);
        disk->queues = queue->next;
        free(queue);
    }
}
