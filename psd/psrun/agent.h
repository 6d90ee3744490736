/* The part of every task that starts and stops its own shards and workers, as the chief says. */
#pragma once

#include "psd/psrun/shards.h"
#include "psd/psrun/uplink.h"

struct worker_process {
    struct child child;
    int rank;
};

struct agent {
    struct net *net;
    const struct settings *settings;
    struct place *place;

    struct uplink uplink;
    uint64_t planned_ms;
    int door_port; /* reserved, in case this task becomes the chief, */
    json_t *will;  /* who then starts from this */

    struct shard_process *shards;
    struct worker_process *workers;
    struct child saver; /* psctl, which asks for the last checkpoint of an unfinished job */
    size_t shard_count, worker_count;

    bool preparing; /* its shards have yet to answer */
    bool retired;   /* no shard is to be started again */
    bool excused;   /* a shard may exit 1 for a last checkpoint that nobody asked for */
    bool stopping, ending, done;
    bool over; /* the process may exit with `status` */
    int status;
};

void agent_init(struct agent *agent, struct net *net, const struct settings *settings,
                struct place *place);

/* Several times a second, and when a child has ended. */
void agent_tick(struct agent *agent);

/* Stops the whole job. `everywhere` if the scheduler has sent the signal to all its processes. */
void agent_interrupt(struct agent *agent, int number, bool everywhere);

/* Passes a signal on to this task's workers, and with `shards` to those too. */
void agent_signal(struct agent *agent, int number, bool shards);
