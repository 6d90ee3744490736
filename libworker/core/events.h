/* The top of the channels' thread: hands frames and the time to the parts of a client, and ends the
 * membership when a connection is lost. */
#pragma once

#include "libworker/core/mending.h"
#include "libworker/core/pieces.h"
#include "libworker/core/waits.h"

struct events {
    struct membership *member;
    struct controls *controls;
    struct links *links;
    struct requests *requests;
    struct calls *calls;
    const struct pieces *pieces;
    struct holding *holding;
    struct uploader *uploader;
    struct steps *steps;
    struct joining *joining;
    struct leaving *leaving;
    struct mending *mending;
    struct waits *waits;
    uint64_t now_ms, tick_ms;
};

struct connection_hooks events_hooks(struct events *events);

/* Returns the time at which it is due again at the latest. */
uint64_t events_poll(struct events *events, uint64_t now_ms);

/* Closes every connection without a word. */
void events_hang_up(struct events *events);
