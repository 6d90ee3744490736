/* The parts of a client, from the bottom up. Each is written by the file of its name alone, which
 * calls and reads only the parts that stand before it here. client.c puts them together, and
 * passes its callers on to them. */
#pragma once

#include "libworker/core/events.h"
#include "libworker/core/row_frames.h"

struct client {
    struct client_config config;
    const struct layout *given; /* over as many shards as the user lists, */
    struct layout dealt;        /* and over another number of a set's */
    struct membership member;
    struct routing routing;
    struct controls controls;
    struct links links;
    struct causes causes;
    struct requests requests;
    struct chunks chunks;
    struct exchange exchange;
    struct errands errands;
    struct row_frames row_frames;
    struct comms comms;
    struct calls calls;
    struct pieces pieces;
    struct seeds seeds;
    struct holding holding;
    struct uploader uploader;
    struct steps steps;
    struct transfers transfers;
    struct joining joining;
    struct leaving leaving;
    struct mending mending;
    struct waits waits;
    struct events events;

    bool unstored;   /* lw_finish() found that the last checkpoint failed */
    void *arrays[8]; /* of the parts, which last as long as the client */
    unsigned array_count;
};
