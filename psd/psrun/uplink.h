/* A task's connection to the chief: finding its door, noticing when it falls silent, and turning to
 * its heir then. */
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

    int chief, heir;          /* tasks. The owner keeps `heir` up to date; -1 for none */
    struct address heir_door; /* and this */
    struct error succession;  /* how the last chief was lost */

    struct channel *channel;
    bool connected; /* ever */
    bool seeking;   /* a chief. The owner sets it at first */
    json_t *told;   /* by uplink_tell() */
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
    return uplink->seeking ? NULL : uplink->channel;
}

/* Sends a note that every later chief must hear too. Takes the reference. */
void uplink_tell(struct uplink *uplink, json_t *note);

/* `lost` is not called. */
void uplink_close(struct uplink *uplink);
