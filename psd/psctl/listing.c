#include "psd/psctl/listing.h"

#include <stdio.h>
#include <string.h>

#include "psd/psctl/jobs.h"
#include "psd/psctl/status.h"

static const Pb__ShardReport nothing = PB__SHARD_REPORT__INIT;

static struct sighting sight_member(const struct roll *roll, const Pb__Member *member,
                                    const char *name, uint32_t part, bool placed)
{
    const struct informant *informant = roll_find(roll, member);
    const Pb__JobReports *list = informant ? informant->list : NULL;
    struct sighting sighting = {member->address, placed, part, list ? &nothing : NULL,
                                informant ? informant->loss.text : ""};
    for (size_t i = 0; list && i < list->n_jobs; i++) {
        const Pb__ShardReport *job = list->jobs[i];
        if (strcmp(job->name, name) == 0 && (!placed || (job->parts && job->part == part)))
            sighting.report = job;
    }
    return sighting;
}

/* In a set, a job that is in use is seen part by part. Returns the count. */
static uint32_t sight(const struct console *console, const char *name, struct sighting *sightings)
{
    const Pb__Charter *charter = console->roll.charter;
    const Pb__Placement *placement = charter ? charter_job(charter, name) : NULL;
    size_t count = placement ? placement->n_parts
                   : charter ? charter->n_members
                             : console->shards.count;
    for (uint32_t i = 0; i < count; i++) {
        if (!charter) {
            const struct terminal *terminal = &console->terminals[i];
            const Pb__ShardReport *job = jobs_find(terminal->list, name);
            sightings[i] = sighting_of(terminal, job ? job : terminal->list ? &nothing : NULL);
            continue;
        }
        const Pb__Holders *holders = placement ? placement->parts[i] : NULL;
        const Pb__Member *member =
            holders ? charter_member(charter, holders->owner) : charter->members[i];
        if (holders && !member)
            sightings[i] = (struct sighting){holders->lost_at, true, i, .loss = "it is lost"};
        else
            sightings[i] = sight_member(&console->roll, member, name, i, holders != NULL);
    }
    return (uint32_t)count;
}

/* Its status, with the workers and the rows only counted. */
static json_t *describe_job(const struct console *console, const char *name)
{
    struct sighting sightings[MAX_SHARDS];
    uint32_t count = sight(console, name, sightings);
    bool held = jobs_is_held(console, name);
    bool has_files = false, all = true;
    uint64_t holders = 0, workers = 0, memory_bytes = 0;
    for (uint32_t i = 0; i < count; i++) {
        const Pb__ShardReport *job = sightings[i].report ? sightings[i].report : &nothing;
        all &= sightings[i].report != NULL;
        holders += job != &nothing && (!held || job->phase != PB__PHASE__EMPTY);
        workers = max_u64(workers, job->worker_count);
        has_files |= job->has_files;
        memory_bytes += job->memory_bytes;
    }
    json_t *job = status_of(name, sightings, count);
    json_object_del(job, "workers");
    json_object_del(job, "tables");
    json_object_set_new(job, "worker_count", json_integer((json_int_t)workers));
    json_object_set_new(job, "shard_count", json_integer((json_int_t)holders));
    json_object_set_new(job, "memory_bytes", json_integer((json_int_t)memory_bytes));
    json_object_set_new(job, "has_files", json_boolean(has_files));
    if (!held && all)
        json_object_set_new(job, "state", json_string("idle"));
    return job;
}

static void print_cell(const json_t *job, const char *key, bool known)
{
    if (known && known_at(job, key))
        printf(" %10lld", integer_at(job, key));
    else
        printf(" %10s", "-");
}

static void print_table(const json_t *jobs)
{
    int width = (int)strlen("job");
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        int own = columns_of(string_at(json_array_get(jobs, i), "name"));
        width = own > width ? own : width;
    }
    printf("%-*s  %-21s %10s %10s %10s %10s %10s\n", width, "job", "state", "step", "of",
           "checkpoint", "workers", "MiB");
    for (size_t i = 0; i < json_array_size(jobs); i++) {
        const json_t *job = json_array_get(jobs, i);
        const char *name = string_at(job, "name");
        printf("%s%*s  %-21s", name, width - columns_of(name), "", string_at(job, "state"));
        print_cell(job, "step", string_at(job, "job"));
        print_cell(job, "steps", true);
        if (!string_at(job, "job") && json_is_true(json_object_get(job, "has_files")))
            printf(" %10s", "on disk");
        else
            print_cell(job, "checkpoint_step", true);
        print_cell(job, "worker_count", true);
        printf(" %10.1f", real_at(job, "memory_bytes") / MIB);
        if (integer_at(job, "rows") > 0)
            printf("  with %lld rows", integer_at(job, "rows"));
        size_t shards = json_array_size(json_object_get(job, "shards"));
        if ((size_t)integer_at(job, "shard_count") < shards)
            printf("  on only %lld of %zu shards", integer_at(job, "shard_count"), shards);
        putchar('\n');
    }
}

static int check_answers(const struct console *console, struct error *error)
{
    const struct roll *roll = &console->roll;
    for (size_t i = 0; roll->charter && i < roll->charter->n_members; i++) {
        struct sighting member = sight_member(roll, roll->charter->members[i], "", 0, false);
        if (!member.report)
            return error_set(error, "cannot reach %s: %s", member.address, member.loss);
    }
    return roll->charter ? 0 : console_check(console, error);
}

int listing_show(const struct console *console, bool json, struct error *error)
{
    json_t *names = jobs_names(console, false), *jobs = json_array();
    json_t *listing = json_pack("{s:o}", "jobs", jobs);
    bool whole = names && listing;
    for (void *at = json_object_iter(names); at && whole; at = json_object_iter_next(names, at))
        whole = json_array_append_new(jobs, describe_job(console, json_object_iter_key(at))) == 0;
    int result = whole ? check_answers(console, error) : error_set(error, "out of memory");
    bool shown = whole && (result == 0 || json_array_size(jobs) > 0);
    if (shown && json)
        status_print_json(listing);
    else if (shown && json_array_size(jobs) > 0)
        print_table(jobs);
    else if (shown)
        puts("no jobs");
    json_decref(names);
    json_decref(listing);
    return result;
}
