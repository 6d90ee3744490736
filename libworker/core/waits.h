/* Nobody waits in silence: while the training loop waits, the log says for what, every few seconds.
 */
#pragma once

#include "libworker/core/joining.h"
#include "libworker/core/transfers.h"

struct waits {
    const struct client_config *config;
    struct chunks *chunks;
    const struct transfers *transfers;
    const struct joining *joining;

    bool active;
    bool several;     /* threads have waited for different things at once */
    int64_t variable; /* or -1 */
    uint64_t since_ms, reminded_ms;
    struct span span;
};

/* A call for that variable, or -1, is to wait, or no longer is. */
void waits_begin(struct waits *waits, int64_t variable, uint64_t now_ms);
void waits_end(struct waits *waits, int64_t variable);

void waits_remind(struct waits *waits, uint64_t now_ms);
