/* The workers on a lane: which steps each takes part in, which chunks it has pushed, and which
 * values are due to it. */
#pragma once

#include "proto/bitset.h"
#include "psd/lane/pace.h"
#include "psd/lane/row_step.h"
#include "psd/lane/transport.h"

/* What a lane knows of one peer and one chunk. */
enum {
    PEER_ANSWERED = 1, /* it has pushed for the chunk's open step */
    PEER_GRANTED = 2,  /* it awaits the value, */
    PEER_READY = 4,    /* which can go to it */
    PEER_LATE = 8,     /* its gradient came after the step had closed */
    PEER_READING = 16, /* its channel reads the chunk from where it lies */
};

struct peer {
    struct peers *peers;
    uint32_t id;
    struct port port;
    struct meter meter;
    uint64_t first_step; /* of its time on the roster, or NEVER */
    uint64_t floor;      /* it abstains from all earlier steps */
    bool exact;          /* it wants its values unrounded */

    uint8_t *flags;      /* by chunk */
    uint64_t *editions;  /* by chunk: the one that it has been given, or 0 */
    struct bitset ready; /* the chunks that are PEER_READY */
    uint32_t reading[MAX_FRAME_CHUNKS];
    uint32_t reading_count;
    struct row_stage stage;
};

/* The user fills the first group. */
struct peers {
    const struct holdings *holdings;
    struct pool *pool;
    struct pace *pace;

    struct peer **at; /* by id, which is the order of ranks */
    uint32_t count, capacity;
    uint32_t *readers; /* by chunk: how many are PEER_READING it */
    uint64_t roster_version;
};

/* These two return false when out of memory. A peer stays in place until peers_remove(), which
 * returns the rank that it had, and leaves its meter readable. */
bool peers_init(struct peers *peers);
bool peers_add(struct peers *peers, struct peer *peer, uint32_t id, const char *name,
               struct channel *channel);
uint32_t peers_remove(struct peers *peers, struct peer *peer);
void peers_free(struct peers *peers);

/* Gives it another connection, which has no grants. What it has pushed still counts. False when out
 * of memory. */
bool peer_rewire(struct peer *peer, struct channel *channel);

struct peer *peers_find(const struct peers *peers, uint32_t id);

/* Returns the earliest first step of those that are new on the roster, or NEVER. */
uint64_t peers_enroll(struct peers *peers, const Pb__Roster *roster);

/* Each whose frame was put off looks again at what it waits for. */
void peers_resume(const struct peers *peers);

/* Before the chunk changes: a slow reader keeps the rest of its frame, and stalls nobody. */
void peers_evict_readers(struct peers *peers, uint32_t index);

/* Takes what a Work frame says of its sender. Returns whether its floor has risen. */
bool peer_note_work(struct peer *peer, const Pb__Work *work);

static inline void peer_grant(struct peer *peer, uint32_t index, uint8_t more_flags)
{
    peer->flags[index] |= PEER_GRANTED | more_flags;
}

static inline void peer_note_answer(struct peer *peer, uint32_t index)
{
    peer->flags[index] |= PEER_ANSWERED;
}

static inline void peer_open_step(struct peer *peer, uint32_t index)
{
    peer->flags[index] &= ~PEER_ANSWERED;
}

static inline bool peer_owes(const struct peer *peer, uint32_t index, uint64_t step)
{
    return peer->first_step <= step && peer->floor <= step && !(peer->flags[index] & PEER_ANSWERED);
}

/* Queues the value, if the peer has granted that and `version` is new enough. */
void peer_offer(struct peer *peer, uint32_t index, uint64_t version, struct point reach);

/* A queued value waits for the next offer. */
void peer_withdraw(struct peer *peer, uint32_t index);

/* The last frame has gone, so the next one can be filled. */
void peer_begin_frame(struct peer *peer);

/* Adds the lowest queued value to the frame, and its number and form to the header, if there is
 * room. */
bool peer_add_value(struct peer *peer, Pb__Values *values);

/* Adds the chunk's optimizer state to the frame. */
void peer_add_state(struct peer *peer, uint32_t index);
