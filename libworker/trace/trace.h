/* The inside of an lw_trace: a ring of slices, and their names. */
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "libworker/libworker.h"
#include "libworker/trace/clock.h"
#include "proto/base/error.h"
#include "proto/bounds.h"

#define TRACE_SLICES (1U << 19)
#define TRACE_NAMES (1U << 16)
#define TRACE_TEXT_BYTES (4 * MIB) /* of all names */
#define TRACE_NAME_BYTES 320       /* of one, with its zero */

struct slice {
    int64_t begin_ns, end_ns; /* by this host's clock */
    int64_t step;             /* or -1 */
    uint32_t bytes, worker;   /* 0 where they do not apply */
    uint16_t name;
    uint16_t track; /* its name */
    uint16_t shard; /* 0 for this process, else 1 + the shard's number */
    uint8_t lane;   /* 1 + its number where a track has one for each lane, else 0 */
    bool numbered;  /* the step is part of its name */
};

struct traced_shard {
    uint64_t instance;
    uint16_t name;
    uint64_t lost; /* slices that it overwrote before they were fetched */
    struct far_clock clock;
};

struct lw_trace {
    char *path;
    pid_t pid;

    pthread_mutex_t lock; /* guards the rest */
    struct slice *slices; /* a ring */
    uint64_t added;

    char *text;
    uint32_t text_bytes, name_count;
    uint32_t name_starts[TRACE_NAMES];
    uint16_t name_table[2 * TRACE_NAMES]; /* by hash; 0 is free */

    /* Of the first of its workers, which alone asks the shards for their slices. */
    unsigned worker_count;
    uint32_t worker; /* 0 until it has joined */
    uint64_t job, generation;
    struct traced_shard *shards;
    uint32_t shard_count;
};

/* With the lock held: the number of a name, which is cut to fit. When there is no more room for
 * names, a new one becomes number 0, which says so. */
uint16_t trace_name(lw_trace *trace, const char *name);

static inline const char *trace_text(const lw_trace *trace, uint16_t name)
{
    return trace->text + trace->name_starts[name];
}

/* With the lock held. A full ring forgets its oldest slice. */
static inline void trace_keep(lw_trace *trace, struct slice slice)
{
    trace->slices[trace->added++ % TRACE_SLICES] = slice;
}
