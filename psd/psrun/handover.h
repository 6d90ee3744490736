/* Under mpirun: task 0 tells the others where it listens, and gives them the job's token.
 *
 * mpirun vouches for who publishes a value, but its daemons talk in the clear. So the token goes to
 * each task under a key that the two agree on by X25519, and an eavesdropper learns nothing. */
#pragma once

#include "psd/psrun/trust.h"

struct card {
    char text[3072];
};

struct handover {
    int task, tasks;
    struct card *card;
    uint8_t *token; /* TOKEN_BYTES */
};

/* Every task calls it once, and then has task 0's `card` and token. If a task has not called it
 * within `patience_ms`, this ends the process with an error. */
int handover_run(const struct handover *own, uint64_t patience_ms, struct error *error);
