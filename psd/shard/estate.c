#include "psd/shard/estate.h"

/* The next members that stay, as many as the set keeps copies. Each takes only what it lacks. */
static void pass_on(struct estate *estate, const struct catalog *catalog, struct part part)
{
    const Pb__Charter *charter = estate->set->charter;
    size_t own = 0;
    while (charter->members[own]->id != estate->set->self)
        own++;
    for (size_t i = 1, left = charter->copies; i < charter->n_members && left > 0; i++) {
        const Pb__Member *heir = charter->members[(own + i) % charter->n_members];
        if (heir->draining)
            continue;
        left--;
        estate->under_way++;
        catalog->disk->pass_on(catalog->disk, catalog->name, part, heir->address);
    }
}

void estate_advance(struct estate *estate)
{
    const struct set *set = estate->set;
    const Pb__Charter *charter = set_awake(set);
    bool due = charter && !set->exiting && charter_member(charter, set->self)->draining &&
               !charter_employs(charter, set->self);
    EACH_ENTRY(entry, estate->table) {
        const struct catalog *catalog = entry_parts(entry)->files.catalog;
        bool passes =
            due && !estate->dealt && !entry->handed_over && !entry_parts(entry)->env.is_ward;
        for (uint32_t i = passes ? catalog->count : 0; i-- > 0;)
            pass_on(estate, catalog, catalog->parts[i]);
    }
    estate->dealt = due;
}

void estate_note_passed(struct estate *estate)
{
    struct shard_host *host = estate->table->env->config->host;
    estate->under_way--;
    host->wake(host);
}
