/* The processes that psrun starts. None outlives it, and neither does what they start in turn:
 * each leads a process group, which a keeper process kills even if psrun gets SIGKILL. Only a child
 * with a `last_signal` is then left to end by itself. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"
#include "psd/psrun/output.h"

#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNAL_BASE 128

struct child {
    pid_t pid; /* 0 unless it runs */
    struct output *outputs[2];
    bool signalled;      /* it has been asked to stop, and a second signal would be rude */
    uint64_t kill_at_ms; /* unless 0 */
};

struct child_plan {
    char *const *argv;
    bool ours;       /* look beside psrun first, not last */
    const char *tag; /* goes before each line of output. NULL: it writes to ours directly */
    bool has_input;
    int last_signal; /* unless 0, it gets this in place of SIGKILL when psrun dies */
    int deaf_to;     /* a signal that it starts with blocked, or 0 */
    void (*prepare)(const void *context); /* runs in the child, to set its environment */
    const void *context;
};

/* Comes before any thread or descriptor is made. Without `groups`, children stay in psrun's process
 * group, for a scheduler that signals and kills by it. */
int children_init(bool groups, struct error *error);

/* Ends the keeper, which kills every child that still runs. */
void children_finish(void);

/* Returns 0, or an exit status as a shell would give it, with an error. */
int child_start(struct child *child, uv_loop_t *loop, const struct child_plan *plan,
                struct error *error);

/* Does nothing unless it runs. */
void child_signal(const struct child *child, int number);

/* Whether a signal such as SIGSTOP holds it. */
bool child_is_frozen(const struct child *child);

/* If the child has just ended: kills what it left behind, and gives its status as a shell would,
 * with a phrase such as "was killed by signal 9 (Killed)". Otherwise -1. */
int child_reap(struct child *child, struct error *how);
