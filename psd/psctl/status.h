/* A job's status: the shards' reports, merged into one JSON object. All text is made from that. */
#pragma once

#include "psd/psctl/console.h"
#include "psd/psctl/fields.h"

/* What one shard, or one part in a set, says of a job. */
struct sighting {
    const char *address;
    bool numbered;
    uint32_t index;
    const Pb__ShardReport *report; /* NULL if it is out of reach, */
    const char *loss;              /* for this reason */
};

struct sighting sighting_of(const struct terminal *terminal, const Pb__ShardReport *report);

/* Its strings are safe to print. NULL when out of memory. */
json_t *status_of(const char *name, const struct sighting *sightings, uint32_t count);

/* That of the console's job, from the terminals' newest reports. */
json_t *status_merge(const struct console *console);

/* After console_survey(): shows what the shards that can be reached know, and then fails if any
 * cannot, or if none knows a job that was named. */
int status_show(const struct console *console, bool json, struct error *error);

void status_print_json(const json_t *status);

/* What follows "Job: ", up to the mode. */
struct error status_title(const json_t *status);

/* NULL if the status has no such worker. */
json_t *status_worker(const json_t *status, uint32_t id);
