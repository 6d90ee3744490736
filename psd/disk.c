#include "psd/disk.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/home.h"
#include "psd/depositor.h"
#include "psd/store/row_file.h"
#include "psd/store/state_folder.h"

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
        TASK_PASS_ON,
    } kind;
    struct part part;
    const struct tensors *saved;
    struct tensors *loaded;
    struct row_save *saved_rows;
    char copy_to[ADDRESS_BYTES]; /* or empty */
    struct bundle bundle;        /* that goes there */
    struct row_load loaded_rows;
    struct row_reading *reading;
    uint64_t max_bytes;
    bool resumes, keep, spare;
    bool failed, lasting;
    struct prunings pruned;
    struct error error;
};

/* One job's, so that its slow file delays no other job's. */
struct disk_queue {
    struct disk_queue *next;
    struct disk *disk;
    char name[MAX_JOB_NAME_BYTES + 1];
    struct disk_task *first, *last;
    struct hold hold; /* only the task that runs touches it */
};

/* ---- In libuv's pool */

static int hold_job(struct disk_task *task)
{
    struct disk_queue *queue = task->queue;
    return place_hold(&queue->disk->place, &queue->hold, queue->name, task->part.point.job,
                      task->kind == TASK_SAVE ? &task->pruned : NULL, &task->error);
}

static int write_part(struct disk_task *task, const char *folder)
{
    checkpoint_clear(folder, task->part);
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
    struct disk *disk = task->queue->disk;
    struct folder root = place_root(&disk->place, task->part.point.job);
    struct folder folder = folder_of_name(root.path, task->queue->name);
    enum part_state state = PART_GOOD;
    switch (task->kind) {
    case TASK_SAVE:
        task->failed = hold_job(task) < 0 || write_part(task, folder.path) < 0;
        if (!task->failed && task->copy_to[0])
            bundle_describe(&task->bundle, folder.path, task->part, &task->error);
        break;
    case TASK_PASS_ON:
        bundle_describe(&task->bundle, folder.path, task->part, &task->error);
        break;
    case TASK_LOAD:
    case TASK_READ_ROWS:
        if (task->resumes)
            hold_job(task); /* reading needs no room, so it goes on even if this fails */
        state = task->reading ? row_file_read(folder.path, task->reading, &task->error)
                              : read_part(task, folder.path);
        task->failed = state != PART_GOOD;
        task->lasting = state != PART_UNREADABLE;
        break;
    case TASK_REMOVE:
        pthread_rwlock_rdlock(&disk->depository.sweeping);
        task->failed = checkpoint_remove(folder.path, task->part, &task->error) < 0;
        pthread_rwlock_unlock(&disk->depository.sweeping);
        break;
    case TASK_RELEASE:
        if (task->keep)
            state_folder_keep(root.path);
        place_release(&disk->place, &task->queue->hold, true);
        break;
    case TASK_SET_ASIDE:
        task->failed =
            checkpoint_set_aside(root.path, task->queue->name, task->part, &task->error) < 0;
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

static void forget_pruned(struct depository *depository, const struct prunings *pruned)
{
    struct disk *disk = CONTAINER_OF(depository, struct disk, depository);
    for (unsigned i = 0; i < pruned->count; i++)
        shard_forget(disk->server->shard, pruned->jobs[i]);
}

static void on_task_run(uv_work_t *work, int status);

static void finish_task(struct disk_task *task)
{
    struct disk_queue *queue = task->queue;
    struct disk *disk = queue->disk;
    struct server *server = disk->server;
    const char *failure = task->failed ? task->error.text : NULL;
    queue->first = task->next;
    if (queue->first)
        uv_queue_work(&server->net.loop, &queue->first->work, run_task, on_task_run);
    forget_pruned(&disk->depository, &task->pruned);
    if (task->kind == TASK_SAVE)
        shard_saved(server->shard, queue->name, failure);
    else if (task->kind == TASK_PASS_ON)
        shard_passed_on(server->shard, queue->name, failure);
    else if (task->kind == TASK_LOAD)
        shard_loaded(server->shard, queue->name, task->loaded, failure, task->lasting);
    else if (task->kind == TASK_READ_ROWS)
        shard_read_rows(server->shard, queue->name, task->reading, failure, task->lasting);
    else if (failure)
        log_warning(disk->place.log, "%s", failure);
    free(task);
    if (!queue->first && !queue->hold.job) {
        *find_queue(disk, queue->name) = queue->next;
        free(queue);
    }
}

static void on_deposited(void *context, const char *failure)
{
    struct disk_task *task = context;
    bool named = !job_name_is_default(task->queue->name);
    if (failure && task->kind == TASK_SAVE)
        log_warning(task->queue->disk->place.log,
                    "%s%s%scannot send a copy of the checkpoint of step %" PRIu64 " to %s: %s",
                    named ? "[" : "", named ? task->queue->name : "", named ? "] " : "",
                    task->part.point.step, task->copy_to, failure);
    if (failure && task->kind == TASK_PASS_ON) {
        task->failed = true;
        error_format(&task->error, "%s: %s", task->copy_to, failure);
    }
    finish_task(task);
}

/* The job's later tasks wait for it, so the files stay as they are. */
static void send_copy(struct disk_task *task)
{
    struct disk *disk = task->queue->disk;
    struct deposit_order order = {
        .net = &disk->server->net,
        .secret = disk->server->secret,
        .timeout_ms = disk->depository.timeout_ms,
        .log = disk->place.log,
        .address = task->copy_to,
        .name = task->queue->name,
        .folder = place_folder(&disk->place, task->queue->name, task->part.point.job),
        .bundle = task->bundle,
        .spare = task->spare,
        .done = on_deposited,
        .context = task,
    };
    if (disk->settling && task->kind == TASK_PASS_ON)
        on_deposited(task, "this shard is exiting");
    else if (!task->bundle.part.count || depositor_start(&order, &task->error) < 0)
        on_deposited(task, task->error.text);
}

static void on_task_run(uv_work_t *work, int status UNUSED)
{
    struct disk_task *task = (struct disk_task *)work;
    struct net *net = &task->queue->disk->server->net;
    (task->copy_to[0] && !task->failed ? send_copy : finish_task)(task);
    net_leave(net);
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
        log_error(disk->place.log, "out of memory");
        _Exit(EXIT_FAILURE);
    }
    *task = wanted;
    task->queue = queue;
    if (queue->first) {
        queue->last->next = task;
    } else {
        queue->first = task;
        uv_queue_work(&disk->server->net.loop, &task->work, run_task, on_task_run);
    }
    queue->last = task;
}

static void save(struct shard_disk *requests, const char *name, const struct tensors *tensors,
                 struct row_save *rows, const char *copy_to)
{
    struct disk_task task = {
        .kind = TASK_SAVE, .part = tensors->part, .saved = tensors, .saved_rows = rows};
    snprintf(task.copy_to, sizeof task.copy_to, "%s", copy_to ? copy_to : "");
    submit(requests, name, task);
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

static void pass_on(struct shard_disk *requests, const char *name, struct part part, const char *to,
                    bool spare)
{
    struct disk_task task = {.kind = TASK_PASS_ON, .part = part, .spare = spare};
    snprintf(task.copy_to, sizeof task.copy_to, "%s", to);
    submit(requests, name, task);
}

static void deposit(struct shard_disk *requests, struct channel *channel, const struct frame *frame)
{
    depository_admit(&CONTAINER_OF(requests, struct disk, requests)->depository, channel,
                     frame->header);
}

static void list_deposit(struct depository *depository, const char *name,
                         const struct part_file *file)
{
    shard_found(CONTAINER_OF(depository, struct disk, depository)->server->shard, name, file->part,
                file->job, file->job_size);
}

int disk_init(struct disk *disk, const char *folder, const char *advice,
              const struct shard_config *config, struct server *server, struct error *error)
{
    *disk = (struct disk){
        .requests = {save, load, read_rows, remove_part, set_aside, release, disk->place.path,
                     folder != NULL, deposit, pass_on},
        .place = {.named = folder != NULL, .log = config->log},
        .depository = {&server->net, &disk->place, config->timeout_ms, list_deposit, forget_pruned,
                       .sweeping = PTHREAD_RWLOCK_INITIALIZER},
        .advice = advice,
        .server = server,
    };
    if (!folder && home_folder(HOME_STATE, disk->place.path, error) < 0)
        return error_set(error, "%s; %s", error->text, advice);
    if (folder && snprintf(disk->place.path, sizeof disk->place.path, "%s", folder) >= PATH_MAX)
        return error_set(error, "the path of --checkpoint-dir is too long");
    return 0;
}

int disk_open(struct disk *disk, struct error *error)
{
    struct scan scan = {disk->place.log, shard_found, disk->server->shard,
                        .lenient = !disk->place.named};
    if (!disk->requests.named) {
        if (state_folder_prepare(disk->place.path, error) < 0)
            return error_set(error, "%s; %s", error->text, disk->advice);
        return state_folder_scan(disk->place.path, &scan, error);
    }
    if (checkpoint_prepare(disk->place.path, error) < 0)
        return -1;
    state_folder_keep(disk->place.path);
    if (realpath(disk->place.path, disk->whole_path))
        disk->requests.folder = disk->whole_path;
    return checkpoint_scan(disk->place.path, &scan, error);
}

static bool is_busy(const struct disk *disk)
{
    for (const struct disk_queue *queue = disk->queues; queue; queue = queue->next) {
        if (queue->first)
            return true;
    }
    return !LIST_EMPTY(&disk->depository.open);
}

void disk_settle(struct disk *disk)
{
    disk->settling = true;
    while (is_busy(disk))
        uv_run(&disk->server->net.loop, UV_RUN_ONCE);
}

void disk_close(struct disk *disk)
{
    disk_settle(disk);
    for (struct disk_queue *queue; (queue = disk->queues);) {
        place_release(&disk->place, &queue->hold, true);
        disk->queues = queue->next;
        free(queue);
    }
}
