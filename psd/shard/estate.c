#include "psd/shard/estate.h"

/* To the next members that stay, as many as the set keeps copies. Each takes only what it lacks. */
static void pass_on(struct entry *home, const struct set *set, struct part part)
{
    const struct catalog *catalog = entry_parts(home)->files.catalog;
    const Pb__Charter *charter = set->charter;
    size_t own = 0;
    while (charter->members[own]->id != set->self)
        own++;
    for (size_t i = 1, left = charter->copies; i < charter->n_members && left > 0; i++) {
        const Pb__Member *heir = charter->members[(own + i) % charter->n_members];
        if (heir->draining)
            continue;
        left--;
        home->passing++;
        catalog->disk->pass_on(catalog->disk, catalog->name, part, heir->address);
    }
}

static bool has_files_to_pass(const struct entry *entry)
{
    const struct job_parts *parts = entry_parts(entry);
    return !parts->env.is_ward && !entry->handed_over && parts->files.catalog->count > 0 &&
           parts->generation.phase == PB__PHASE__EMPTY;
}

void estate_advance(struct table *table, const struct set *set)
{
    const Pb__Charter *charter = set_awake(set);
    bool drains =
        charter && set->draining && !set->exiting && charter_member(charter, set->self)->draining;
    EACH_ENTRY(entry, table) {
        const struct catalog *catalog = entry_parts(entry)->files.catalog;
        bool due = drains && has_files_to_pass(entry);
        for (uint32_t i = due && !entry->passed ? catalog->count : 0; i-- > 0;)
            pass_on(entry, set, catalog->parts[i]);
        entry->passed = due;
    }
}

void estate_note_passed(struct table *table, struct set *set, const char *name, const char *failure)
{
    table_find(table, name)->passing--;
    table->env->config->host->wake(table->env->config->host);
    if (!failure || set->exiting)
        return;
    struct error reason;
    error_format(&reason, "a checkpoint of the job '%s' could not be passed on to %s", name,
                 failure);
    if (set->signalled) /* which is common when a whole set is stopped */
        log_info(table->env->log, "%s", reason.text);
    set_fail_drain(set, reason.text);
}

bool estate_is_settled(const struct table *table)
{
    EACH_ENTRY(entry, table) {
        if (has_files_to_pass(entry) && !entry->passed)
            return false;
    }
    return !estate_is_moving(table);
}

bool estate_is_moving(const struct table *table)
{
    EACH_ENTRY(entry, table) {
        if (entry->passing > 0)
            return true;
    }
    return false;
}
