/* The name by which workers and psctl find one of a shard's jobs. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"
#include "proto/base/text.h"

#define DEFAULT_JOB "default"
#define MAX_JOB_NAME_BYTES 80 /* with every byte escaped, it is still a file's name */

/* Any UTF-8 text of that size is a name, but for control characters. */
int job_name_check(const char *name, struct error *error);

bool job_name_is_default(const char *name);

/* What a suggested command needs to reach the job: " --job NAME", or nothing. */
struct shell_word job_name_flag(const char *name);
