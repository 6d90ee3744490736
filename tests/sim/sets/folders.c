/* The disks of a set. Each has the checkpoints that its shard wrote, and those that others have
 * deposited there. */
#include "tests/sim/loops.h"
#include "tests/sim/sets/sets.h"

struct stored {
    struct stored *next;
    struct sim_job *job;
    struct tensors *tensors;
    struct row_files *rows; /* may be NULL */
    bool gone;
};

struct task {
    struct task *next;
    enum {
        SAVE,
        DEPOSIT, /* what a save with a `copy_to` turns into */
        LOAD,
        READ_ROWS,
        REMOVE,
        PASS_ON,
    } kind;
    struct part part;
    const struct tensors *tensors;
    struct row_save *saved_rows;
    struct row_file *row_file;
    struct row_files *rows;
    uint32_t copy_to; /* or SIM_SHARDS */
    struct row_load loaded_rows;
    struct row_reading *reading;
};

#define EACH_FILE(file, index)                                                                     \
    for (struct stored * (file) = cluster.sites[index].files; (file); (file) = (file)->next)       \
        if (!(file)->gone && (file)->job == focus)

static struct stored *find(uint32_t index, struct part part)
{
    EACH_FILE(file, index)
    {
        if (part_equal(file->tensors->part, part))
            return file;
    }
    return NULL;
}

/* ---- Whole checkpoints */

/* How many disks have the part that fewest have. */
static uint32_t count_copies(const struct tensors *like)
{
    uint32_t disks[SIM_SHARDS] = {0}, fewest = SIM_SHARDS;
    for (uint32_t index = 0; index < SIM_SHARDS; index++) {
        EACH_FILE(file, index)
        {
            struct part part = file->tensors->part;
            if (part_equal(part, part_at(like->part.point, part.index, like->part.count)) &&
                tensors_fit_together(like, file->tensors))
                disks[part.index] |= 1U << index;
        }
    }
    for (uint32_t i = 0; i < like->part.count; i++)
        fewest = (uint32_t)min_u64(fewest, (uint64_t)__builtin_popcount(disks[i]));
    return fewest;
}

/* Of that job, with so many copies of each part. Zeros if there is none. */
static struct point newest(uint64_t job, uint32_t copies)
{
    struct point best = {0};
    for (uint32_t index = 0; index < SIM_SHARDS; index++) {
        EACH_FILE(file, index)
        {
            struct part part = file->tensors->part;
            if (part.point.job == job && part.index == 0 && !part.initial &&
                (!best.job || point_before(best, part.point)) &&
                count_copies(file->tensors) >= copies)
                best = part.point;
        }
    }
    return best;
}

void folders_check_end(void)
{
    uint64_t job = focus->lineage ? focus->lineage->start.job : 0;
    if (cluster.copies < 2 || world.shard_count < 2 || cluster.struck_us || focus->left_early ||
        !newest(job, 1).job)
        return;
    require(point_equal(newest(job, 1), newest(job, 2)),
            "the checkpoint of step %" PRIu64 " would not survive the loss of a disk",
            newest(job, 1).step);
}

/* ---- Tasks */

static void trace_file(uint32_t index, const char *verb, struct part part)
{
    if (sim_verbosity > 1)
        trace("disk %u %s part %u/%u of step %" PRIu64 " at %" PRIu64, index, verb, part.index,
              part.count, part.point.step, part.point.position);
}

static void store(uint32_t index, const struct task *task)
{
    trace_file(index, "gets", task->part);
    struct stored *replaced = find(index, task->part), *file = sim_alloc(sizeof *file);
    if (replaced)
        replaced->gone = true;
    *file = (struct stored){cluster.sites[index].files, focus, disk_copy_tensors(task->tensors),
                            .rows = task->rows};
    cluster.sites[index].files = file;
    uint32_t copies = task->part.initial ? 0 : count_copies(file->tensors);
    if (spec_is_held(&focus->spec) && focus->states)
        state_check_part(file->tensors, task->part.point)->filed |= copies > 0;
    if (copies < 2)
        return;
    sim_cases[CASE_SAFE_CHECKPOINT]++;
    focus->safe = task->part.point;
    focus->safe_us = world.now_us;
}

static const struct row_files *find_chain(uint32_t index, const struct row_chain *chain)
{
    uint32_t last = chain->count - 1;
    EACH_FILE(file, index)
    {
        if (chain->count > 0 && file->rows && file->rows->chain.count > last &&
            file->rows->chain.links[last].id == chain->links[last].id)
            return file->rows;
    }
    return NULL;
}

/* Returns why it fails, or NULL. */
static const char *write_file(const struct server *server, struct task *task)
{
    struct row_save *rows = task->saved_rows;
    require(rows || !focus->tables || task->part.initial, "a checkpoint has no rows");
    const struct row_files *earlier = rows ? find_chain(server->index, &rows->chain) : NULL;
    if (rows && rows->chain.count > 0 && !earlier) {
        require(focus->restarted, "%s adds to row files that it lacks", server->process.name);
        rows->chain.count = 0;
        return "a row file is gone";
    }
    if (rows)
        task->rows = row_file_finish(task->row_file, rows, task->part.point.step, earlier);
    if (!spec_is_held(&focus->spec) && !task->part.initial)
        tree_check_stored(task->tensors);
    store(server->index, task);
    return NULL;
}

static bool deposit(const struct server *from, const struct task *task)
{
    struct server *to = world.servers[task->copy_to];
    if (!to || to->process.thaw_us > world.now_us ||
        !hosts_can_talk(from->process.host, to->process.host))
        return false;
    store(to->index, task);
    const struct tensors *tensors = cluster.sites[to->index].files->tensors;
    shard_found(to->shard, focus->name, tensors->part, tensors->job.bytes, tensors->job.size);
    struct sim_job *job = focus;
    wire_settle(&to->process);
    focus = job;
    return true;
}

static void pass_file_on(const struct server *server, struct task *task)
{
    const struct stored *file = find(server->index, task->part);
    task->tensors = file ? file->tensors : NULL;
    task->rows = file ? file->rows : NULL;
    bool deposited = file && deposit(server, task);
    shard_passed_on(server->shard, focus->name, !file || deposited ? NULL : "it does not answer");
}

static void read_file(const struct server *server, const struct task *task)
{
    const struct stored *file = find(server->index, task->part);
    const char *failure = file ? NULL : "a file is gone";
    struct error error;
    if (task->reading && file)
        row_files_read(file->rows, file->tensors, task->reading);
    if (task->reading)
        shard_read_rows(server->shard, focus->name, task->reading, failure, !file);
    else if (!file)
        shard_loaded(server->shard, focus->name, NULL, failure, true);
    else if (row_files_load(file->rows, file->tensors, &task->loaded_rows, &error) < 0)
        shard_loaded(server->shard, focus->name, NULL, error.text, false);
    else
        shard_loaded(server->shard, focus->name, disk_copy_tensors(file->tensors), NULL, false);
}

static void remove_file(uint32_t index, struct stored *file)
{
    trace_file(index, "loses", file->tensors->part);
    uint64_t job = file->tensors->part.point.job;
    struct point whole = newest(job, 1), safe = newest(job, 2);
    file->gone = true;
    /* A lost owner may have written a file that nobody has heard of. */
    bool unheard = focus->taken_over && (!safe.job || !point_before(newest(job, 1), safe));
    require(focus->restarted || focus->spec.async || cluster.lost_disks > 0 ||
                point_equal(whole, newest(job, 1)) || unheard,
            "a shard deletes a file of the newest whole checkpoint, of step %" PRIu64, whole.step);
}

static void on_task(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer->owner, struct server, process);
    struct tenancy *tenancy = CONTAINER_OF(timer, struct tenancy, timer);
    struct task *task = tenancy->first;
    focus = tenancy->job;
    const char *failure = task->kind == SAVE ? write_file(server, task) : NULL;
    bool goes_on = task->kind == SAVE && !failure && task->copy_to < SIM_SHARDS;
    tenancy->first = goes_on ? task : task->next;
    if (tenancy->first)
        timer_arm(timer, below(world.disk_us));
    if (goes_on) {
        task->kind = DEPOSIT;
        return;
    }
    if (task->kind == DEPOSIT)
        deposit(server, task);
    if (task->kind <= DEPOSIT)
        shard_saved(server->shard, focus->name, failure);
    else if (task->kind == PASS_ON)
        pass_file_on(server, task);
    else if (task->kind != REMOVE)
        read_file(server, task);
    else if (find(server->index, task->part))
        remove_file(server->index, find(server->index, task->part));
    wire_settle(&server->process);
}

static void submit(struct shard_disk *requests, const char *name, struct task wanted)
{
    focus_on(name);
    struct tenancy *disk = tenancy_of(CONTAINER_OF(requests, struct server, disk));
    struct task *task = sim_alloc(sizeof *task);
    *task = wanted;
    if (!disk->first)
        timer_arm(&disk->timer, below(world.disk_us));
    *(disk->first ? &disk->last->next : &disk->first) = task;
    disk->last = task;
}

static void save(struct shard_disk *requests, const char *name, const struct tensors *tensors,
                 struct row_save *rows, const char *copy_to)
{
    submit(requests, name,
           (struct task){.kind = SAVE,
                         .part = tensors->part,
                         .tensors = tensors,
                         .saved_rows = rows,
                         .row_file = rows ? row_file_begin(rows) : NULL,
                         .copy_to = copy_to ? site_of(copy_to) : SIM_SHARDS});
}

static void load(struct shard_disk *requests, const char *name, struct part part,
                 uint64_t max_bytes UNUSED, bool resumes UNUSED, struct row_load rows)
{
    submit(requests, name, (struct task){.kind = LOAD, .part = part, .loaded_rows = rows});
}

static void read_rows(struct shard_disk *requests, const char *name, struct row_reading *reading)
{
    submit(requests, name,
           (struct task){.kind = READ_ROWS, .part = reading->part, .reading = reading});
}

static void remove_part(struct shard_disk *requests, const char *name, struct part part)
{
    submit(requests, name, (struct task){.kind = REMOVE, .part = part});
}

static void pass_on(struct shard_disk *requests, const char *name, struct part part, const char *to,
                    bool spare UNUSED)
{
    submit(requests, name, (struct task){.kind = PASS_ON, .part = part, .copy_to = site_of(to)});
}

static void release(struct shard_disk *requests UNUSED, const char *name UNUSED, uint64_t id UNUSED,
                    bool keep UNUSED)
{
}

void folder_open(struct server *server)
{
    server->disk =
        (struct shard_disk){save,    load,      read_rows,          remove_part,       remove_part,
                            release, "/folder", world.named_folder, .pass_on = pass_on};
    EACH_JOB() {
        *tenancy_of(server) =
            (struct tenancy){.timer = {.fire = on_task, .owner = &server->process}, .job = focus};
        EACH_FILE(file, server->index)
        shard_found(server->shard, focus->name, file->tensors->part, file->tensors->job.bytes,
                    file->tensors->job.size);
    }
}

void folder_finish(struct server *server)
{
    for (uint32_t i = 0; i < world.job_count; i++) {
        while (server->tenancies[i].first)
            on_task(&server->tenancies[i].timer);
    }
}

void folder_crash(struct server *server)
{
    EACH_JOB() {
        struct task *task = tenancy_of(server)->first;
        if (task && task->kind == SAVE && one_in(2))
            write_file(server, task);
    }
}

void folder_close(struct server *server)
{
    for (uint32_t i = 0; i < world.job_count; i++) {
        for (const struct task *task = server->tenancies[i].first; task; task = task->next)
            row_reading_destroy(task->reading);
    }
}

void folder_lose(uint32_t index)
{
    for (struct stored *file = cluster.sites[index].files; file; file = file->next)
        file->gone = true;
    cluster.lost_disks++;
    cluster.sites[index].wiped = true;
    EACH_JOB()
        focus->lost_folder = true;
}

void folders_free(void)
{
    for (uint32_t index = 0; index < SIM_SHARDS; index++) {
        for (const struct stored *file = cluster.sites[index].files; file; file = file->next)
            tensors_destroy(file->tensors);
    }
}
