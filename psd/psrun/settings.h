/* What the command line asks of psrun. */
#pragma once

#include <string.h>

#include "proto/address.h"
#include "proto/base/log.h"
#include "proto/job_name.h"

#define HEARTBEAT_MS 500

struct settings {
    char **program;          /* and its arguments; ends with NULL */
    int64_t shards, workers; /* of the whole job. 0: as the scheduler's tasks suggest */
    int64_t copies;          /* 0: as the deal suggests */
    const char *job, *interface, *secret_file;
    uint64_t timeout_ms, step_timeout_ms;
    struct log log;

    /* For psd, which checks them. Each may be NULL. */
    const char *checkpoint_dir, *checkpoint_steps, *checkpoint_secs, *table_dir;
    struct address metrics; /* its text is empty if there is none */
};

static inline bool settings_keep_checkpoints(const struct settings *settings)
{
    return !settings->checkpoint_dir || strcmp(settings->checkpoint_dir, "none") != 0;
}

/* How long tasks have to find each other, and shards to answer. */
static inline uint64_t settings_start_ms(const struct settings *settings)
{
    return 3 * settings->timeout_ms;
}

/* How long a connection may be silent. */
static inline uint64_t settings_silence_ms(const struct settings *settings)
{
    return max_u64(settings->timeout_ms, 4 * (uint64_t)HEARTBEAT_MS);
}

/* How long tasks have to find the chief's heir. One may notice the loss a whole silence later. */
static inline uint64_t settings_regroup_ms(const struct settings *settings)
{
    return 2 * settings_silence_ms(settings);
}
