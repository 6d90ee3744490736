/* The jobs that the shards know, by the lists that console_survey() has brought. */
#pragma once

#include <jansson.h>

#include "psd/psctl/console.h"

/* NULL if there is no list, or no such job in it. */
const Pb__ShardReport *jobs_find(const Pb__JobReports *list, const char *name);

/* Whether some shard holds its values. */
bool jobs_is_held(const struct console *console, const char *name);

/* An object whose keys are the names of all jobs, or of those that are `held`. */
json_t *jobs_names(const struct console *console, bool held);

/* The first few of those, as words for a shell. Empty if there is none. */
struct error jobs_describe(const struct console *console, bool held);

/* Fails, naming those that exist, if no shard knows the console's job. The job `default` is only
 * missed beside others. */
int jobs_check_known(const struct console *console, struct error *error);
