/* Where this process stands among the scheduler's tasks, and how they find each other: task 0
 * listens, and the others dial it. Without a scheduler there is one task. */
#pragma once

#include "proto/net/net.h"
#include "psd/psrun/trust.h"

#define PLACE_MAX_DOORS 32

enum scheduler {
    SCHEDULER_NONE,
    SCHEDULER_MPIRUN,
    SCHEDULER_SLURM,
};

struct place {
    enum scheduler scheduler;
    int task, tasks;
    char host[ADDRESS_BYTES];    /* equal for tasks of one host, and for no others */
    char address[ADDRESS_BYTES]; /* on --interface, and else empty */

    struct address doors[PLACE_MAX_DOORS]; /* where the chief may be, the likeliest first */
    size_t door_count;
    struct trust trust;
};

/* Reads the scheduler's variables. */
int place_find(struct place *place, const struct settings *settings, struct error *error);

/* Finds the doors and the keys. Task 0 first starts `listener`, whose owner has set it up. Under
 * mpirun this blocks until every task has called it. */
int place_meet(struct place *place, const struct settings *settings, struct listener *listener,
               struct error *error);

/* For the chief's heir: starts `listener` on a port that it has reserved. */
int place_reopen_door(struct place *place, struct listener *listener, unsigned port,
                      struct error *error);

/* Binds a free port of `host`, or of every address, for good and without listening. The kernel then
 * gives it to nobody who asks for a free one, yet one can listen on it. Returns the port, or -1. */
int place_reserve_port(const char *host);

/* Writes host:port, or [host]:port. */
void place_join_address(char text[ADDRESS_BYTES], const char *host, unsigned port);
