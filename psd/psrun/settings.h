/* What the command line asks of psrun. */
#ifndef PSD_PSRUN_SETTINGS_H
#define PSD_PSRUN_SETTINGS_H

#include "proto/address.h"
#include "proto/base/log.h"

struct settings {
    char **program;          /* and its arguments; ends with NULL */
    int64_t shards, workers; /* of the whole job. 0: as the scheduler's tasks suggest */
    const char *interface, *secret_file;
    uint64_t timeout_ms;
    struct log log;

    /* For psd, which checks them. Each may be NULL. */
    const char *checkpoint_dir, *checkpoint_steps, *checkpoint_secs;
    struct address metrics; /* its text is empty if there is none */
};

/* How long tasks have to find each other, and shards to answer. */
static inline uint64_t settings_start_ms(const struct settings *settings)
{
    return 3 * settings->timeout_ms;
}

#endif
