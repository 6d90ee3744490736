/* Under mpirun: task 0 tells the others where it listens, and gives them the job's token.
 *
 * mpirun vouches for who publishes a value, but its daemons talk in the clear. So the token goes to
 * each task under a key that the two agree on by X25519, and an eavesdropper learns nothing. */
#ifndef PSD_PSRUN_HANDOVER_H
#define PSD_PSRUN_HANDOVER_H

#include "psd/psrun/place.h"

struct card {
    char text[PLACE_MAX_DOORS * 64 + 1024];
};

/* Every task calls it once, and then has task 0's `card` and token. If a task has not called it
 * within `patience_ms`, this ends the process with an error. */
int handover(struct place *place, struct card *card, uint64_t patience_ms, struct error *error);

#endif
