/* A shard's jobs by name. In a set, a name has a job for each part that the shard serves: its home,
 * which has the files and outlasts the others, and after it any wards. */
#pragma once

#include "psd/job/job.h"
#include "psd/job/parts.h"

struct entry {
    struct job *job;
    uint64_t used_ms;
    bool closed; /* since the signal */
    int status;  /* with which it last closed */

    /* Of a home, in a set. */
    bool placed;
    bool passed;             /* its files, by a shard that drains, */
    uint32_t passing;        /* of which so many are on their way */
    struct recopy {          /* of its files, after a loss */
        bool due, failed;    /* the second, some file in this round */
        struct point newest; /* in the catalog, when it fell due */
        uint32_t rounds, next;
        uint64_t retry_ms;
    } recopy;
    bool handed_over;   /* it has moved away with its workers, and will write a checkpoint there */
    uint64_t wanted_ms; /* 1 + when a client last waited for a placement, or 0 */
    uint64_t closing_epoch; /* in which this shard has moved to end the placement */
    uint64_t idle_ms;
    uint32_t failures;   /* of its moves, */
    uint64_t retry_ms;   /* and when the next may begin */
    uint64_t exposed_ms; /* 1 + since when a part has lacked a copy, or 0 */
};

/* The user fills the first group. */
struct table {
    const struct job_env *env;
    const struct job_hooks *hooks;
    void *owner;

    struct entry *jobs; /* the default one's home, and then by name */
    uint32_t count, room;
    int status; /* of the jobs that are forgotten */
};

#define EACH_ENTRY(entry, table)                                                                   \
    for (struct entry * (entry) = (table)->jobs;                                                   \
         (entry) && (entry) < (table)->jobs + (table)->count; (entry)++)

static inline const struct job_parts *entry_parts(const struct entry *entry)
{
    return job_parts(entry->job);
}

/* A home, or NULL. The second makes it if need be, and is NULL when out of memory. An entry is
 * valid until the table changes. */
struct entry *table_find(const struct table *table, const char *name);
struct entry *table_get(struct table *table, const char *name);

/* The one that serves that part of that placement, or NULL. */
struct job *table_find_part(const struct table *table, const char *name, uint64_t placement,
                            uint32_t part);

/* NULL when out of memory. */
struct job *table_add_ward(struct table *table, struct job *home);
void table_remove(struct table *table, struct entry *entry);

/* Lets names go of which nothing is left but counts, beyond so many. Returns whether some went. */
bool table_forget(struct table *table, uint32_t remembered);

/* The part of that job to which the disk's next answer goes. */
struct job *table_find_asker(const struct table *table, const char *name, bool of_load);

/* A packed JobReports for the caller to free, or NULL when out of memory. `set` may be NULL. */
uint8_t *table_report(const struct table *table, bool with_workers, Pb__SetReport *set,
                      size_t *size);

void table_free(struct table *table);
