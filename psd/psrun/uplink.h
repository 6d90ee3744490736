/* A task's connection to the chief: finding its door, and noticing when it falls silent. */
#pragma once

#include "psd/psrun/note.h"
#include "psd/psrun/place.h"

struct uplink {
    /* Set by the owner. */
    struct net *net;
    const struct settings *settings;
    struct place *place;
    const struct note_handler *handlers;
    void (*lost)(void *owner, const char *reason); /* for good, and logged already */
    void *owner;

    struct channel *channel;
    bool connected; /* ever */
    size_t door;
    uint64_t began_ms, dial_ms, reminded_ms, heard_ms;
    struct error obstacle; /* the most telling reason why no door has opened */
    bool obstacle_is_secret;
};

/* Several times a second. */
void uplink_tick(struct uplink *uplink);

/* NULL unless notes can be sent. */
static inline struct channel *uplink_channel(const struct uplink *uplink)
{
    return uplink->connected ? uplink->channel : NULL;
}

/* `lost` is not called. */
void uplink_close(struct uplink *uplink);
