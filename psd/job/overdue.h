/* A training loop that hangs goes on sending heartbeats. Shard 0 evicts it once the job has stood
 * still for it much longer than a step takes, and much sooner after a request to stop. */
#pragma once

#include "psd/job/ending.h"

struct overdue {
    const struct ending *ending;

    bool stepping;
    uint64_t step, step_ms; /* the queue's next, and for how long it has been */
    uint64_t usual_ms;
    uint64_t held_ms; /* by some workers, while others wait */
    bool stopping;
};

void overdue_clear(struct overdue *overdue);

/* Calls `expel` for each worker that is to go. */
void overdue_tick(struct overdue *overdue, uint64_t awake_ms,
                  void (*expel)(void *context, struct worker *worker, const char *reason),
                  void *context);
