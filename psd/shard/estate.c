#include "psd/shard/estate.h"

#define FIRST_RETRY_MS 5000ULL
#define RETRY_DOUBLINGS 10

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
static void pass_on(struct entry *home, const Pb__Member *heir, struct part part, bool spare)
{
    const struct catalog *catalog = entry_parts(home)->files.catalog;
    home->passing++;
    catalog->disk->pass_on(catalog->disk, catalog->name, part, heir->address, spare);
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
            pass_on(home, heir, catalog->parts[i], false);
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

/* A job that ends before its repair leaves a last checkpoint without copies. One that it writes
 * after that makes up for all earlier ones. */
static void note_need(struct entry *entry, bool members_changed)
{
    const struct job_parts *parts = entry_parts(entry);
    const struct catalog *catalog = parts->files.catalog;
    struct point newest = catalog->count > 0 ? catalog->parts[0].point : (struct point){0};
    bool runs = entry->placed && parts->generation.phase == PB__PHASE__READY;
    if (members_changed || (runs && entry->exposed_ms))
        entry->recopy = (struct recopy){.due = true, .newest = newest};
    else if (runs && !point_equal(newest, entry->recopy.newest))
        entry->recopy.due = false;
}

static void end_round(struct entry *home)
{
    const struct job_env *env = &entry_parts(home)->env;
    struct recopy *recopy = &home->recopy;
    recopy->due = recopy->failed;
    if (!recopy->failed)
        log_info(env->log, "this shard's checkpoint files are on a second disk again");
    recopy->retry_ms =
        env->clock->now_ms + (FIRST_RETRY_MS << min_u64(recopy->rounds++, RETRY_DOUBLINGS));
    recopy->failed = false;
    recopy->next = 0;
}

/* One file at a time and the newest first, since a job that starts waits for it. Earlier runs under
 * the same name are left out: nothing resumes from them. */
static void recopy(struct entry *home, const Pb__Charter *charter, const Pb__Member *self)
{
    const struct job_parts *parts = entry_parts(home);
    struct catalog *catalog = parts->files.catalog;
    struct recopy *recopy = &home->recopy;
    if (!recopy->due || home->placed || home->passing || !has_files_to_pass(home) ||
        parts->env.clock->now_ms < recopy->retry_ms)
        return;
    if (recopy->next >= catalog->count ||
        catalog->parts[recopy->next].point.job != catalog->parts[0].point.job) {
        end_round(home);
        return;
    }
    const Pb__Member *heir = find_heir(charter, self, catalog->parts[recopy->next]);
    if (heir) {
        catalog->sends_spare = true;
        pass_on(home, heir, catalog->parts[recopy->next++], true);
    }
}

static void fail_recopy(struct entry *home, const struct error *reason)
{
    struct recopy *recopy = &home->recopy;
    if (recopy->next == 0) /* the members have changed since */
        return;
    /* A first round may have met an heir that was leaving, as when a whole set is stopped. */
    if (!recopy->failed)
        log_line(entry_parts(home)->env.log, recopy->rounds > 0 ? LOG_WARNING : LOG_INFO,
                 "%s; trying again later", reason->text);
    recopy->failed = true;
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
    struct catalog *catalog = entry_parts(home)->files.catalog;
    bool recopied = catalog->sends_spare; /* which went before any others */
    catalog->sends_spare = false;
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
