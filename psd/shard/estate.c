#include "psd/shard/estate.h"

#define RETRY_MS 30000

/* The member that stays and is farthest from `holder`. Among equals, all who have a file choose the
 * same, so that it does not spread further with each loss. NULL if there is none. */
static const Pb__Member *find_heir(const Pb__Charter *charter, const Pb__Member *holder,
                                   struct part part)
{
    const Pb__Member *heir = NULL;
    uint64_t best = 0;
    for (size_t i = 0; i < charter->n_members; i++) {
        const Pb__Member *member = charter->members[i];
        uint64_t lot = random_next(&(uint64_t){member->id ^ (part.point.job + part.index)});
        uint64_t rank = (uint64_t)member_distance(holder, member) << 62 | lot >> 2;
        if (member != holder && !member->draining && rank >= best) {
            heir = member;
            best = rank;
        }
    }
    return heir;
}

/* It takes only what it lacks. */
static void pass_on(struct entry *home, const Pb__Member *heir, struct part part)
{
    const struct catalog *catalog = entry_parts(home)->files.catalog;
    home->passing++;
    catalog->disk->pass_on(catalog->disk, catalog->name, part, heir->address);
}

static bool has_files_to_pass(const struct entry *entry)
{
    const struct job_parts *parts = entry_parts(entry);
    return !parts->env.is_ward && !entry->handed_over && parts->files.catalog->count > 0 &&
           parts->generation.phase == PB__PHASE__EMPTY;
}

/* ---- A drain */

static void bequeath(struct entry *home, const Pb__Charter *charter, const Pb__Member *self)
{
    const struct catalog *catalog = entry_parts(home)->files.catalog;
    for (uint32_t i = catalog->count; i-- > 0;) {
        const Pb__Member *heir = self;
        for (uint32_t left = charter->copies;
             left > 0 && (heir = find_heir(charter, heir, catalog->parts[i])); left--)
            pass_on(home, heir, catalog->parts[i]);
    }
}

static void fail_drain(struct estate *estate, const struct error *reason)
{
    if (estate->set->signalled) /* which is common when a whole set is stopped */
        log_info(estate->table->env->log, "%s", reason->text);
    set_fail_drain(estate->set, reason->text);
}

bool estate_is_settled(const struct table *table)
{
    EACH_ENTRY(entry, table) {
        if (has_files_to_pass(entry) && !entry->passed)
            return false;
    }
    return !estate_is_moving(table);
}

/* ---- After a loss */

/* Returns whether some file may lack a copy that it could now have. */
static bool note_members(struct estate *estate, const Pb__Charter *charter)
{
    bool changed = estate->member_count == 1 && charter->n_members > 1;
    for (size_t i = 0; i < estate->member_count; i++)
        changed |= !charter_member(charter, estate->members[i]);
    estate->member_count = charter->n_members;
    for (size_t i = 0; i < charter->n_members; i++)
        estate->members[i] = charter->members[i]->id;
    return changed;
}

/* A job that ends before its repair leaves a last checkpoint without copies. */
static void note_need(struct entry *entry, bool members_changed)
{
    bool runs = entry->placed && entry_parts(entry)->generation.phase == PB__PHASE__READY;
    if (runs || members_changed)
        entry->recopy = (struct recopy){.due = !runs || entry->exposed_ms,
                                        .under_way = entry->recopy.under_way};
}

/* One file at a time and the newest first, since a job that starts waits for the disk. Earlier runs
 * under the same name are left out: nothing resumes from them. */
static void recopy(struct entry *home, const Pb__Charter *charter, const Pb__Member *self)
{
    const struct job_parts *parts = entry_parts(home);
    const struct catalog *catalog = parts->files.catalog;
    struct recopy *recopy = &home->recopy;
    if (!recopy->due || home->placed || home->passing || !has_files_to_pass(home) ||
        parts->env.clock->now_ms < recopy->retry_ms)
        return;
    if (recopy->next >= catalog->count ||
        catalog->parts[recopy->next].point.job != catalog->parts[0].point.job) {
        recopy->due = false;
        log_info(parts->env.log, "this shard's checkpoint files are on a second disk again");
        return;
    }
    const Pb__Member *heir = find_heir(charter, self, catalog->parts[recopy->next]);
    if (heir) {
        recopy->under_way = true;
        pass_on(home, heir, catalog->parts[recopy->next++]);
    }
}

static void fail_recopy(struct entry *home, const struct error *reason)
{
    const struct job_env *env = &entry_parts(home)->env;
    log_warning(env->log, "%s; trying again in %d s", reason->text, RETRY_MS / 1000);
    if (home->recopy.next > 0) { /* or else the members have changed since */
        home->recopy.next = 0;
        home->recopy.retry_ms = env->clock->now_ms + RETRY_MS;
    }
}

/* ---- Both */

void estate_advance(struct estate *estate)
{
    const struct set *set = estate->set;
    const Pb__Charter *charter = set_awake(set);
    const Pb__Member *self = charter && !set->exiting ? charter_member(charter, set->self) : NULL;
    bool changed = set->charter && note_members(estate, set->charter);
    EACH_ENTRY(entry, estate->table) {
        bool drains = self && set->draining && self->draining && has_files_to_pass(entry);
        if (drains && !entry->passed)
            bequeath(entry, charter, self);
        entry->passed = drains;
        note_need(entry, changed);
        if (self && !set->draining && charter->copies > 1)
            recopy(entry, charter, self);
    }
}

void estate_note_passed(struct estate *estate, const char *name, const char *failure)
{
    struct entry *home = table_find(estate->table, name);
    struct shard_host *host = estate->table->env->config->host;
    bool recopied = home->recopy.under_way;
    home->recopy.under_way = false;
    home->passing--;
    host->wake(host);
    if (!failure || estate->set->exiting)
        return;
    struct error reason;
    error_format(&reason, "a checkpoint of the job '%s' could not be passed on to %s", name,
                 failure);
    if (recopied)
        fail_recopy(home, &reason);
    else
        fail_drain(estate, &reason);
}

bool estate_is_moving(const struct table *table)
{
    EACH_ENTRY(entry, table) {
        if (entry->passing > 0)
            return true;
    }
    return false;
}
