#include "psd/shard/table.h"

#include <stdlib.h>
#include <string.h>

static bool is_named(const struct entry *entry, const char *name)
{
    return strcmp(job_name(entry->job), name) == 0;
}

struct entry *table_find(const struct table *table, const char *name)
{
    EACH_ENTRY(entry, table) {
        if (is_named(entry, name))
            return entry;
    }
    return NULL;
}

struct job *table_find_part(const struct table *table, const char *name, uint64_t placement,
                            uint32_t part)
{
    EACH_ENTRY(entry, table) {
        struct post post = entry_parts(entry)->env.post;
        if (post.placement == placement && post.part == part && is_named(entry, name))
            return entry->job;
    }
    return NULL;
}

struct job *table_find_asker(const struct table *table, const char *name, bool of_load)
{
    struct job *asker = NULL;
    uint64_t lowest = UINT64_MAX;
    EACH_ENTRY(entry, table) {
        uint64_t ticket = files_ticket(&entry_parts(entry)->files, of_load);
        if (ticket < lowest && is_named(entry, name)) {
            lowest = ticket;
            asker = entry->job;
        }
    }
    return asker;
}

static struct entry *add(struct table *table, const char *name, struct job *home)
{
    if (table->count == table->room) {
        struct entry *jobs = reallocarray(table->jobs, 2 * table->room + 1, sizeof *jobs);
        if (!jobs)
            return NULL;
        table->jobs = jobs;
        table->room = 2 * table->room + 1;
    }
    struct job_env env = *table->env;
    env.name = name;
    struct job *job = job_create(&env, home, table->hooks, table->owner);
    if (!job)
        return NULL;
    uint32_t at = table->count++;
    for (; at > 1 && strcmp(job_name(table->jobs[at - 1].job), name) > 0; at--)
        table->jobs[at] = table->jobs[at - 1];
    table->jobs[at] = (struct entry){job, .used_ms = env.clock->now_ms};
    return &table->jobs[at];
}

struct entry *table_get(struct table *table, const char *name)
{
    struct entry *entry = table_find(table, name);
    return entry ? entry : add(table, name, NULL);
}

struct job *table_add_ward(struct table *table, struct job *home)
{
    const struct entry *entry = add(table, job_name(home), home);
    return entry ? entry->job : NULL;
}

void table_remove(struct table *table, struct entry *entry)
{
    struct job *job = entry->job;
    table->status |= entry->status;
    struct entry *end = table->jobs + --table->count;
    memmove(entry, entry + 1, (size_t)(end - entry) * sizeof *entry);
    job_destroy(job);
}

static enum job_use use_of(const struct table *table, const struct entry *entry)
{
    enum job_use use = job_use(entry->job);
    bool has_ward =
        entry + 1 < table->jobs + table->count && is_named(entry + 1, job_name(entry->job));
    bool needed = entry->placed || entry->passing || entry->wanted_ms || has_ward ||
                  entry_parts(entry)->env.post.set;
    return needed && use < JOB_KEPT ? JOB_KEPT : use;
}

bool table_forget(struct table *table, uint32_t remembered)
{
    uint32_t before = table->count;
    for (uint32_t i = table->count; i-- > 1;) {
        enum job_use use = use_of(table, &table->jobs[i]);
        if (use == JOB_UNUSED)
            table_remove(table, &table->jobs[i]);
        else if (use == JOB_ACTIVE)
            table->jobs[i].used_ms = table->env->clock->now_ms;
    }
    for (;;) {
        struct entry *oldest = NULL;
        uint32_t count = 0;
        EACH_ENTRY(entry, table) {
            if (entry == table->jobs || use_of(table, entry) != JOB_REMEMBERED)
                continue;
            oldest = oldest && oldest->used_ms <= entry->used_ms ? oldest : entry;
            count++;
        }
        if (count <= remembered)
            return table->count < before;
        table_remove(table, oldest);
    }
}

uint8_t *table_report(const struct table *table, bool with_workers, Pb__SetReport *set,
                      size_t *size)
{
    Pb__JobReports head = PB__JOB_REPORTS__INIT;
    head.set = set;
    struct byte_queue packed = {0};
    bool room = byte_queue_reserve(&packed, pb__job_reports__get_packed_size(&head) + 1);
    packed.end = room ? pb__job_reports__pack(&head, packed.bytes) : 0;
    EACH_ENTRY(entry, table) {
        if (room && (entry == table->jobs || job_is_known(entry->job)))
            room = job_report(entry->job, with_workers, &packed);
    }
    *size = packed.end;
    if (room)
        return packed.bytes;
    free(packed.bytes);
    return NULL;
}

void table_free(struct table *table)
{
    while (table->count > 0)
        job_destroy(table->jobs[--table->count].job);
    free(table->jobs);
}
