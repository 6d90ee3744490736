/* A job's status: the shards' reports, merged into one JSON object. All text is made from that. */
#pragma once

#include <jansson.h>

#include "psd/psctl/console.h"

/* `reports` are as the terminals are listed, with NULL for a shard out of reach. Its strings are
 * safe to print. NULL when out of memory. */
json_t *status_of(const struct console *console, const char *name,
                  const Pb__ShardReport *const *reports);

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

/* What is missing or null reads as 0, NULL or false. */

static inline json_int_t integer_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline const char *string_at(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static inline double real_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static inline bool true_at(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static inline bool known_at(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key));
}

static inline void raise_real(json_t *object, const char *key, double value)
{
    if (value > real_at(object, key) || !known_at(object, key))
        json_object_set_new(object, key, json_real(value));
}
