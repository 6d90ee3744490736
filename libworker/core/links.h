/* A worker's data connections, one to each lane of each shard. They know nothing of what they
 * carry: each kind of traffic brings a table of functions. */
#pragma once

#include "libworker/core/spares.h"
#include "libworker/core/transports.h"
#include "proto/bitset.h"

struct link {
    struct links *set;
    const struct control *control;
    struct channel *channel;
    const struct link_transport *transport;
    uint32_t number, lane;
    bool linked;
    bool rewinds; /* when it is linked, since it has lost a connection */
    bool doubted; /* it was given up, so whoever has the other end may still act on its grants */
    uint64_t down_ms;    /* for which it has been without one */
    struct link *reader; /* takes the values of its pushes from the part's copy, on this host */
    struct link *twin;   /* of a reader */
    uint64_t unheard_ms; /* as its lane last said */
    const struct carried *sender; /* of the frame that is leaving */
    struct payload out, in;
};

struct link_traffic {
    enum message_type answer; /* the frames that are its own */

    /* When the links have been made, and when they are gone. `open` is false when out of memory. */
    bool (*open)(void *owner);
    void (*close)(void *owner);

    /* The link has a new connection. Those later in the list come first. */
    void (*rewind)(void *owner, const struct link *link);
    /* Sends one frame with that payload, which starts empty, or returns false if it has none. */
    bool (*send)(void *owner, const struct link *link, struct payload *payload);
    void (*sent)(void *owner, const struct payload *payload);

    /* Checks an answer's header, and says where its payload goes. `receive` follows when that has
     * come. */
    int (*expect)(void *owner, const struct link *link, const void *header, struct payload *payload,
                  struct error *error);
    void (*receive)(void *owner, const struct link *link, const void *header,
                    struct payload *payload);
};

#define TRAFFIC_KINDS 4

struct links {
    const struct client_config *config;
    const struct controls *controls;
    struct carried {
        const struct link_traffic *traffic; /* whose `open`, `rewind` and `sent` may be NULL */
        void *owner;
    } carried[TRAFFIC_KINDS]; /* the most urgent first, which is opened last */

    struct link *all; /* those of a shard lie together, by lane */
    uint32_t *firsts; /* by listed shard */
    uint32_t count, linked, shared_shards;
    uint32_t with_payloads, round_trip_us; /* the longest trip. Both outlast the links */
    bool unshared; /* the arenas have been renewed under it, so it stays with sockets */
    struct bitset with_news;
    struct spares spares;
};

/* False when out of memory; they must be closed all the same. */
bool links_open(struct links *links);
void links_close(struct links *links);

/* Where the copy of a part is on this host and its owner is not. */
void links_open_readers(struct links *links);

/* The part has another owner, so its links go there. */
void links_renew(struct links *links, const struct control *control);

/* A link has something to send. Unlike links_wake(), which acts on it, this touches no channel. */
void links_note_news(struct links *links, uint32_t number);
void links_wake(struct links *links);

void links_tick(struct links *links, uint64_t awake_ms);

/* The number of the link to a shard's lane 0. */
uint32_t links_first_of(const struct links *links, const struct control *control);

enum links_state {
    LINKS_IDLE,
    LINKS_DOUBTFUL, /* one has missed a heartbeat, in either direction */
    LINKS_HELD_UP,  /* one has bytes to send, or has fallen silent */
};

enum links_state links_state(const struct links *links);
