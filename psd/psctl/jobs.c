#include "psd/psctl/jobs.h"

#include <string.h>

#define NAMED_JOBS 8

/* A shard lists the job `default` even if it has never had one. */
static bool exists(const Pb__ShardReport *job)
{
    return !job_name_is_default(job->name) || job->phase != PB__PHASE__EMPTY || job->has_files ||
           (job->totals && job->totals->generations > 0);
}

const Pb__ShardReport *jobs_find(const Pb__JobReports *list, const char *name)
{
    const Pb__ShardReport *found = NULL;
    for (size_t i = 0; list && i < list->n_jobs; i++) {
        const Pb__ShardReport *job = list->jobs[i];
        if (strcmp(job->name, name) == 0 && exists(job) &&
            (!found || found->phase == PB__PHASE__EMPTY))
            found = job;
    }
    return found;
}

/* Each may be NULL, and a shard may come twice. */
struct lists {
    const Pb__JobReports *each[MAX_SHARDS + MAX_MEMBERS];
    size_t count;
};

static struct lists gather(const struct console *console)
{
    const struct roll *roll = &console->roll;
    struct lists lists = {.count = 0};
    for (uint32_t i = 0; i < console->shards.count; i++)
        lists.each[lists.count++] = console->terminals[i].list;
    for (size_t i = 0; roll->charter && i < roll->charter->n_members; i++) {
        const struct informant *informant = roll_find(roll, roll->charter->members[i]);
        lists.each[lists.count++] = informant ? informant->list : NULL;
    }
    return lists;
}

bool jobs_is_held(const struct console *console, const char *name)
{
    struct lists lists = gather(console);
    for (size_t i = 0; i < lists.count; i++) {
        const Pb__ShardReport *job = jobs_find(lists.each[i], name);
        if (job && job->phase != PB__PHASE__EMPTY)
            return true;
    }
    return false;
}

json_t *jobs_names(const struct console *console, bool held)
{
    json_t *names = json_object();
    struct lists lists = gather(console);
    for (size_t shard = 0; shard < lists.count; shard++) {
        const Pb__JobReports *list = lists.each[shard];
        for (size_t i = 0; list && i < list->n_jobs; i++) {
            const Pb__ShardReport *job = list->jobs[i];
            if ((held ? job->phase != PB__PHASE__EMPTY : exists(job)) &&
                job_name_check(job->name, &(struct error){0}) == 0)
                json_object_set_new(names, job->name, json_true());
        }
    }
    return names;
}

struct error jobs_describe(const struct console *console, bool held)
{
    struct error text = {""};
    json_t *names = jobs_names(console, held);
    size_t count = 0;
    for (void *at = json_object_iter(names); at && count < NAMED_JOBS && strlen(text.text) < 200;
         at = json_object_iter_next(names, at))
        error_format(&text, "%s%s%s", text.text, count++ ? ", " : "",
                     shell_word(json_object_iter_key(at)).text);
    if (count < json_object_size(names))
        error_format(&text, "%s and %zu more", text.text, json_object_size(names) - count);
    json_decref(names);
    return text;
}

int jobs_check_known(const struct console *console, struct error *error)
{
    for (uint32_t i = 0; i < console->shards.count; i++) {
        if (jobs_find(console->terminals[i].list, console->job))
            return 0;
    }
    struct error others = jobs_describe(console, false);
    if (!others.text[0] && job_name_is_default(console->job))
        return 0;
    if (console_check(console, error) < 0)
        return -1;
    if (!others.text[0])
        return error_set(error, "the shards know no job %s, nor any other",
                         shell_word(console->job).text);
    return error_set(error, "the shards know no job %s, only %s; choose with --job",
                     shell_word(console->job).text, others.text);
}
