/* The part of every task that starts and stops its own shards and workers, as the chief says. */
#ifndef PSD_PSRUN_AGENT_H
#define PSD_PSRUN_AGENT_H

#include <limits.h>

#include "psd/psrun/place.h"
#include "psd/psrun/shards.h"

struct worker_process {
    struct child child;
    int rank;
};

struct agent {
    /* Set by the owner. */
    struct net *net;
    const struct settings *settings;
    const struct place *place;

    struct channel *channel; /* to the chief */
    size_t door;
    uint64_t began_ms, dial_ms, second_ms, reminded_ms;
    struct error obstacle; /* the most telling reason why no door has opened */
    enum loss obstacle_kind;

    char secret_file[PATH_MAX];
    struct secret secret;
    struct shard_process *shards;
    struct worker_process *workers;
    struct child saver; /* psctl, which orders the last checkpoint of an unfinished job */
    size_t shard_count, worker_count;

    bool connected; /* ever */
    bool preparing; /* its shards have yet to answer */
    bool stopping, ending, done;
    bool over; /* the process may exit with `status` */
    int status;
};

/* Several times a second, and when a child has ended. */
void agent_tick(struct agent *agent);

/* Stops the whole job. `everywhere` if the scheduler has sent the signal to all its processes. */
void agent_interrupt(struct agent *agent, int number, bool everywhere);

/* Passes a signal on to this task's workers, and with `shards` to those too. */
void agent_signal(struct agent *agent, int number, bool shards);

#endif
