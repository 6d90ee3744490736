/* A job's status: the shards' reports, merged into one JSON object. All text is made from that. */
#ifndef PSD_PSCTL_STATUS_H
#define PSD_PSCTL_STATUS_H

#include <jansson.h>

#include "psd/psctl/console.h"

/* From the terminals' newest reports. Its strings are safe to print. NULL when out of memory. */
json_t *status_merge(const struct console *console);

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

#endif
