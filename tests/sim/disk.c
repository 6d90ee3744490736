/* Checkpoint folders. As in psd, a file appears whole or not at all, and damage is found either by
 * the scan at the start or by reading it. */
#include "psd/job/parts.h"
#include "tests/sim/loops.h"
#include "tests/sim/tables.h"

struct file {
    struct file *next;
    struct tensors *tensors;
    uint32_t folder;
    uint64_t written_us;
    enum {
        SOUND,
        FLIPPED,
        CUT,
        GONE,
    } health;
    const struct epoch *epoch;
    const struct version *versions[SIM_CHUNKS];
    struct row_files *rows; /* may be NULL */
};

struct task {
    struct task *next;
    enum task_kind {
        SAVE,
        LOAD,
        READ_ROWS,
        REMOVE,
        SET_ASIDE,
    } kind;
    struct part part;
    const struct tensors *tensors;
    struct file *file;
    struct row_save *saved_rows;
    struct row_file *row_file; /* that those go to */
    struct row_load loaded_rows;
    struct row_reading *reading;
    uint64_t asked_us;
};

/* When there are fewer shards than before, their operator gathers the files. */
static bool is_in_folder(const struct file *file, const struct server *server)
{
    return file->health != GONE &&
           (world.shared_folder || file->folder % world.shard_count == server->index);
}

static struct file *find(const struct server *server, struct part part)
{
    for (struct file *file = focus->files; file; file = file->next) {
        if (is_in_folder(file, server) && part_equal(file->tensors->part, part))
            return file;
    }
    return NULL;
}

struct tensors *disk_copy_tensors(const struct tensors *from)
{
    struct error error;
    struct tensors *to =
        tensors_create(from->part, from->job.bytes, from->job.size, UINT64_MAX, &error);
    if (!to)
        sim_fail("%s", error.text);
    for (uint32_t i = 0; i < from->chunk_count; i++)
        tensors_copy_chunk(to, from, &from->layout.chunks[from->numbers[i]]);
    return to;
}

static bool serves(const struct file *file, struct point point)
{
    struct part part = file->tensors->part;
    bool stands_in = part.last && file->health == SOUND; /* or its generation may come again */
    return part.point.job == point.job && part.point.generation == point.generation &&
           (stands_in ? part.point.step <= point.step : part.point.step == point.step);
}

/* In async mode a later checkpoint has a lower step if tokens were handed back in between. */
static bool is_overtaken(const struct file *file)
{
    struct part part = file->tensors->part;
    for (const struct file *later = focus->files; later != file; later = later->next) {
        struct part other = later->tensors->part;
        bool lower = other.point.step < part.point.step;
        other.point.step = part.point.step;
        if (lower && part_equal(other, part))
            return focus->spec.async;
    }
    return false;
}

/* An overtaken file is about to be deleted, so nobody need take it for sound. */
static struct point newest(uint64_t job, uint64_t before_us, unsigned worst_health)
{
    struct point best = {0};
    for (const struct file *file = focus->files; file; file = file->next) {
        struct part part = file->tensors->part;
        if ((job ? part.point.job != job : part.initial) ||
            (best.job && !point_before(best, part.point)) || file->health > worst_health ||
            file->written_us >= before_us || (worst_health == SOUND && is_overtaken(file)))
            continue;
        uint32_t found = 0;
        for (const struct file *other = focus->files; other; other = other->next) {
            if (serves(other, part.point) && other->tensors->part.count == part.count &&
                tensors_fit_together(file->tensors, other->tensors) &&
                (job || !other->tensors->part.initial) && other->health <= worst_health &&
                other->written_us < before_us)
                found |= 1U << other->tensors->part.index;
        }
        if (found == (1U << part.count) - 1)
            best = part.point;
    }
    return best;
}

struct point disk_newest(uint64_t job, uint64_t before_us)
{
    return newest(job, before_us, SOUND);
}

/* The file that a chunk of the checkpoint is read from. NULL if that is an initial one. */
static const struct file *find_source(struct point point, uint32_t chunk)
{
    const struct file *first = NULL, *best = NULL;
    for (const struct file *file = focus->files; file; file = file->next) {
        if (file->health != SOUND || !serves(file, point) || file->tensors->part.initial)
            continue;
        first = first ? first : file;
        require(file->epoch == first->epoch, "the checkpoint of step %" PRIu64 " mixes two runs",
                point.step);
        require(file->tensors->part.point.position <= point.position,
                "the job resumes at sample %" PRIu64 ", and a file of its checkpoint is further",
                point.position);
        if (file->versions[chunk] &&
            (!best || point_before(best->tensors->part.point, file->tensors->part.point)))
            best = file;
    }
    for (const struct file *file = focus->files; file && !best; file = file->next) {
        if (serves(file, point) && file->versions[chunk])
            best = file; /* deleted or damaged since it was read */
    }
    return best;
}

const struct version *disk_version(struct point point, uint32_t chunk)
{
    const struct file *file = find_source(point, chunk);
    return file ? file->versions[chunk] : NULL;
}

const struct sheet *disk_sheet(struct point point, uint32_t section)
{
    uint32_t first = focus->layout->first_anchor;
    const struct file *file = NULL; /* any, for their number. Some parts may be initial ones */
    for (uint32_t i = 0; i < SIM_SHARDS && !file; i++)
        file = find_source(point, first + i);
    file =
        file ? find_source(point, first + section_shard(section, file->tensors->part.count)) : NULL;
    return file ? file->rows->sheet : NULL;
}

/* ---- Tasks */

static uint32_t count_files(const struct file *like)
{
    uint32_t count = 0;
    for (const struct file *file = focus->files; file; file = file->next)
        count += file->health != GONE && file->tensors->part.index == like->tensors->part.index &&
                 file->tensors->part.point.job == like->tensors->part.point.job;
    return count;
}

static void check_upload(const struct file *file)
{
    struct part part = file->tensors->part;
    struct state *state = state_check_part(file->tensors, part.point);
    uint32_t found = 0;
    for (const struct file *other = focus->files; other; other = other->next) {
        if (other->health != GONE && serves(other, part.point) &&
            tensors_fit_together(file->tensors, other->tensors))
            found |= 1U << other->tensors->part.index;
    }
    state->filed |= found == (1U << part.count) - 1;
    sim_cases[CASE_FILED] += found == (1U << part.count) - 1;
}

/* Whether the model of chunks knows what it must hold. */
static bool has_versions(const struct tensors *tensors)
{
    return !world.unchecked && !tensors->part.initial && !spec_is_held(&focus->spec);
}

/* Of its chunks, which come first. */
static uint32_t count_versions(const struct tensors *tensors)
{
    uint32_t count = has_versions(tensors) ? tensors->chunk_count : 0;
    while (count > 0 && !model_follows(tensors->numbers[count - 1]))
        count--;
    return count;
}

/* A row file goes with the last part that names it. Returns one that names the chain's last. */
static const struct row_files *find_chain(const struct server *server,
                                          const struct row_chain *chain)
{
    uint32_t last = chain->count - 1;
    for (const struct file *file = focus->files; file && chain->count > 0; file = file->next) {
        if (is_in_folder(file, server) && file->rows && file->rows->chain.count > last &&
            file->rows->chain.links[last].id == chain->links[last].id)
            return file->rows;
    }
    return NULL;
}

static bool lacks_chain(const struct server *server, const struct task *task)
{
    const struct row_save *rows = task->saved_rows;
    bool lacks = rows && rows->chain.count > 0 && !find_chain(server, &rows->chain);
    require(!lacks || focus->lost_folder || focus->restarted,
            "shard %u adds to row files that it has deleted", server->index);
    return lacks;
}

static void write_rows(const struct server *server, const struct task *task)
{
    struct file *file = task->file;
    file->rows = row_file_finish(task->row_file, task->saved_rows, task->part.point.step,
                                 find_chain(server, &task->saved_rows->chain));
    if (!has_versions(task->tensors))
        return;
    struct sheet found = {0};
    row_files_replay(file->rows, &found);
    file->rows->sheet = inventory_check(
        &found, (struct comparison){file->epoch, server->index, .step = task->part.point.step},
        file->versions, "checkpoint");
    sim_cases[CASE_ROW_FILE]++;
}

static void write_file(struct server *server, const struct task *task)
{
    struct file *replaced = find(server, task->part), *file = task->file;
    require(task->saved_rows || !focus->tables || task->part.initial, "a checkpoint has no rows");
    if (task->saved_rows)
        write_rows(server, task);
    /* One that is written again has been there all along. */
    file->written_us = replaced && replaced->health == SOUND ? replaced->written_us : world.now_us;
    if (replaced)
        replaced->health = GONE;
    file->tensors = disk_copy_tensors(task->tensors);
    for (uint32_t i = 0; i < count_versions(file->tensors); i++)
        model_check_stored(file->tensors, i, file->versions[file->tensors->numbers[i]]);
    file->folder = server->index;
    file->next = focus->files;
    focus->files = file;
    require(!focus_has_ranks(), "a job without variables writes a checkpoint");
    if (spec_is_held(&focus->spec) && focus->states)
        check_upload(file);
    /* Two are kept, and a few more when a worker leaves before its news has gone out. */
    require(focus->harmed || focus->left_early || task->part.point.generation > 1 ||
                count_files(file) <= 6,
            "checkpoints pile up");
}

/* `replaced`: its shard has begun another job. Files that came after it `asked_us` do not count. */
static void remove_file(struct file *file, bool replaced, uint64_t asked_us)
{
    bool initial = file->tensors->part.initial;
    bool abandoned = spec_is_held(&focus->spec) && focus->left_early; /* its worker may have gone */
    require(focus->harmed || initial || abandoned || is_overtaken(file) || count_files(file) > 2,
            "a shard keeps fewer than two checkpoints");
    uint64_t job = file->tensors->part.point.job;
    struct point before = newest(job, asked_us + 1, CUT);
    file->health = GONE;
    trace("file %u of step %" PRIu64 " of job %s is deleted%s", file->tensors->part.index,
          file->tensors->part.point.step, focus->name, initial ? ", an initial one" : "");
    /* In one folder, a shard may know another's file from when it was still an initial one. */
    initial |= world.shared_folder && file->tensors->part.point.step == 0;
    require(focus->lost_folder || (initial && replaced) || is_overtaken(file) ||
                point_equal(before, newest(job, asked_us + 1, CUT)),
            "a shard deletes a file of the newest whole checkpoint, of step %" PRIu64, before.step);
}

static void read_file(struct server *server, const struct task *task, const struct file *file)
{
    bool answers = world.unreadable_until_us[server->index] <= world.now_us;
    const char *failure = !answers                ? "the disk does not answer"
                          : !file                 ? "a file is gone"
                          : file->health != SOUND ? "a file is damaged"
                                                  : NULL;
    struct error error;
    if (task->reading && !failure)
        row_files_read(file->rows, file->tensors, task->reading);
    if (task->reading)
        shard_read_rows(server->shard, focus->name, task->reading, failure, failure && answers);
    else if (failure)
        shard_loaded(server->shard, focus->name, NULL, failure, answers);
    else if (row_files_load(file->rows, file->tensors, &task->loaded_rows, &error) < 0)
        shard_loaded(server->shard, focus->name, NULL, error.text, false);
    else
        shard_loaded(server->shard, focus->name, disk_copy_tensors(file->tensors), NULL, false);
}

static void on_task(struct timer *timer)
{
    struct server *server = CONTAINER_OF(timer->owner, struct server, process);
    struct tenancy *tenancy = CONTAINER_OF(timer, struct tenancy, timer);
    struct task *task = tenancy->first;
    focus = tenancy->job;
    struct file *file = find(server, task->part);
    tenancy->first = task->next;
    if (task->next)
        timer_arm(timer, below(world.disk_us));
    if (task->kind == SAVE && world.full_until_us[server->index] > world.now_us) {
        shard_saved(server->shard, focus->name, "the disk is full");
    } else if (task->kind == SAVE && lacks_chain(server, task)) {
        task->saved_rows->chain.count = 0;
        shard_saved(server->shard, focus->name, "a row file is gone");
    } else if (task->kind == SAVE) {
        write_file(server, task);
        shard_saved(server->shard, focus->name, NULL);
    } else if (task->kind == LOAD || task->kind == READ_ROWS) {
        read_file(server, task, file);
    } else if (task->kind == REMOVE && file) {
        remove_file(file, task->part.point.job != server_job(server)->generation.start.job,
                    task->asked_us);
    } else if (file) {
        file->health = GONE;
    }
    wire_settle(&server->process);
}

static void submit(struct shard_disk *requests, const char *name, struct task wanted)
{
    focus_on(name);
    struct tenancy *disk = tenancy_of(CONTAINER_OF(requests, struct server, disk));
    struct task *task = sim_alloc(sizeof *task);
    *task = wanted;
    task->asked_us = world.now_us;
    if (!disk->first)
        timer_arm(&disk->timer, below(world.disk_us));
    *(disk->first ? &disk->last->next : &disk->first) = task;
    disk->last = task;
}

static void save(struct shard_disk *requests, const char *name, const struct tensors *tensors,
                 struct row_save *rows, const char *copy_to UNUSED)
{
    struct server *server = CONTAINER_OF(requests, struct server, disk);
    focus_on(name);
    struct file *file = sim_alloc(sizeof *file);
    model_watch(server);
    file->epoch = tenancy_of(server)->epoch;
    for (uint32_t i = 0; i < count_versions(tensors); i++)
        file->versions[tensors->numbers[i]] = model_snapshot(tenancy_of(server)->epoch, tensors, i);
    submit(requests, name,
           (struct task){.kind = SAVE,
                         .part = tensors->part,
                         .tensors = tensors,
                         .file = file,
                         .saved_rows = rows,
                         .row_file = rows ? row_file_begin(rows) : NULL});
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

static void set_aside(struct shard_disk *requests, const char *name, struct part part)
{
    submit(requests, name, (struct task){.kind = SET_ASIDE, .part = part});
}

/* Nothing is pruned here. */
static void release(struct shard_disk *requests UNUSED, const char *name UNUSED, uint64_t id UNUSED,
                    bool keep UNUSED)
{
}

static void scan(struct server *server)
{
    *tenancy_of(server) =
        (struct tenancy){.timer = {.fire = on_task, .owner = &server->process}, .job = focus};
    for (struct file *file = focus->files; file; file = file->next) {
        const struct tensors *tensors = file->tensors;
        file->folder %= world.shard_count;
        bool own = tensors->part.index == server->index && tensors->part.count == world.shard_count;
        if (is_in_folder(file, server) && file->health != CUT && (world.named_folder || own))
            shard_found(server->shard, focus->name, tensors->part, tensors->job.bytes,
                        tensors->job.size);
    }
}

void disk_open(struct server *server)
{
    server->disk =
        (struct shard_disk){save,    load,      read_rows,          remove_part,    set_aside,
                            release, "/folder", world.named_folder, .deposit = NULL};
    EACH_JOB()
        scan(server);
}

void disk_finish(struct server *server)
{
    for (uint32_t i = 0; i < world.job_count; i++) {
        while (server->tenancies[i].first)
            on_task(&server->tenancies[i].timer);
    }
}

void disk_crash(struct server *server)
{
    EACH_JOB() {
        const struct task *task = tenancy_of(server)->first;
        if (task && task->kind == SAVE && !lacks_chain(server, task) && one_in(2))
            write_file(server, task);
    }
}

void disk_close(struct server *server)
{
    for (uint32_t i = 0; i < world.job_count; i++) {
        for (const struct task *task = server->tenancies[i].first; task; task = task->next)
            row_reading_destroy(task->reading);
    }
}

void disk_damage_one(void)
{
    for (struct file *file = focus->files; file; file = file->next) {
        if (file->health == SOUND && one_in(2)) {
            trace("FAULT: file %u of step %" PRIu64 " is damaged", file->tensors->part.index,
                  file->tensors->part.point.step);
            file->health = one_in(2) ? FLIPPED : CUT;
            return;
        }
    }
}

void disk_lose_folder(const struct server *server)
{
    for (struct file *file = focus->files; file; file = file->next)
        file->health = is_in_folder(file, server) ? GONE : file->health;
    focus->lost_folder = true;
}

void disk_free(void)
{
    for (const struct file *file = focus->files; file; file = file->next)
        tensors_destroy(file->tensors);
}
