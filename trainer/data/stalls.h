/* Storage may hang, and a thread that waits for it can say nothing. So each call that may block is
 * listed while it lasts, and a watcher names the file every few seconds. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>

#include "proto/base/error.h"
#include "proto/base/log.h"

/* Lies on the stack of the thread that waits. */
struct stall {
    const char *path;
    unsigned seconds;
    struct stall *next, **link;
};

/* Around one call, on any thread. `path` lasts until the end. Both leave errno alone. */
void stall_begin(struct stall *stall, const char *path);
void stall_end(struct stall *stall);

/* Starts as zeros. The list is the process's, so of several watchers only one speaks. */
struct stall_watcher {
    const struct log *log;
    pthread_t thread;
    sem_t stop;
    bool runs;
};

int stall_watcher_start(struct stall_watcher *watcher, const struct log *log, struct error *error);
void stall_watcher_stop(struct stall_watcher *watcher);
