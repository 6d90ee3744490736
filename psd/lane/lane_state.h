/* The inside of a lane, shared by lane.c (peers and frames), slot.c (the life of a chunk),
 * pace.c (what it counts) and transfers.c (optimizer state). */
#ifndef PSD_LANE_STATE_H
#define PSD_LANE_STATE_H

#include "proto/bitset.h"
#include "psd/lane/delays.h"
#include "psd/lane/lane.h"
#include "psd/lane/pace.h"
#include "psd/lane/pool.h"
#include "psd/lane/trace_ring.h"
#include "psd/optimizer/optimizer.h"

#define NEVER UINT64_MAX

/* What a lane knows of one peer and one chunk. */
enum {
    ANSWERED = 1,  /* it has pushed for the chunk's open step */
    GRANTED = 2,   /* it awaits the value */
    PUBLISHED = 4, /* the current value is in its arena */
    SENDING = 8,   /* its channel reads the value from where it lies */
    LATE = 16,
};

/* A receive buffer that the slots keep, because the first gradients of their steps lie in it. */
struct loan {
    void *block;
    uint32_t users;
};

#define LOANS 8

struct peer {
    struct lane *lane;
    struct channel *channel;
    uint32_t id;
    char name[WORKER_NAME_BYTES];
    uint64_t first_step; /* of its time on the roster, or NEVER */
    uint64_t floor;      /* it abstains from all earlier steps */
    bool exact;
    float *values; /* its arenas, if they are mapped */
    const float *gradients;
    void *block;       /* receives its payloads; from the pool */
    struct loan *loan; /* of that block, during a frame */
    uint32_t taken;    /* pushes of a frame that waits for its turn */

    uint8_t *flags;      /* by slot */
    struct bitset ready; /* slots whose value can go to it */
    struct bitset gets;  /* slots whose optimizer state it has asked for */
    float *put;          /* receives the payload of a Put */
    struct gather gather;
    uint32_t sending[MAX_FRAME_CHUNKS];
    uint32_t sending_count;

    uint64_t late_steps, after_late_step; /* each counts once, however many chunks it had */
    uint64_t silent_ms;
    struct peer_pace pace;
    struct delays delays;
    struct peer *next_lost;
    struct error loss;
};

/* A chunk, and the gradients of its open step. */
struct slot {
    const struct chunk *chunk;
    uint64_t version; /* sync: the step that is open */
    double weight_decay;

    /* A step's first gradient is not added to anything. It stays where it arrived, with its weight
     * still to be applied: in a block that it fills, in a loan, or in the arena of
     * `holder`. */
    struct term sum;
    float *store; /* the accumulator; a full chunk borrows it from the pool */
    struct loan *loan;
    struct peer *holder;
    uint32_t count;
    double total_weight;
    double rate;
    uint32_t rate_giver;

    uint32_t cursor;  /* no earlier peer is awaited */
    uint32_t readers; /* peers that are SENDING it */
    bool to_copy;     /* for the snapshot, */
    bool ripe;        /* whose step it has reached */
    bool updated;
};

struct lane {
    struct lane_config config;
    const Pb__Job *spec;
    const struct kernels *kernels;
    struct optimizer optimizer;

    struct slot *slots;
    uint32_t slot_count;
    struct pool pool;
    struct loan loans[LOANS];
    float *stores; /* of the chunks that are not full */
    size_t stores_bytes;

    struct peer *peers[MAX_WORKERS]; /* by id, which is the order of ranks */
    uint32_t peer_count;
    struct peer *lost;
    bool any_paused;

    uint64_t horizon, position; /* only steps below the horizon have begun, and can close */
    uint64_t roster_version, barrier_serial;
    uint64_t quiet_rates_until, quiet_overflow_until; /* steps */

    struct tensors *copy;
    uint64_t copy_step;
    uint32_t uncopied;
    uint32_t copy_cursor; /* lane_copy_some() has passed the slots before it */
    bool copy_missed, sealed;

    struct lane_pace pace;
    struct arrival last;           /* of the newest step that has been delivered whole */
    struct trace_ring *trace_ring; /* NULL while nobody reads it */
    bool updated; /* for the trace_ring: the optimizer has run since the frame began */
};

/* Only while the lane has a ring. */
void tracing_note_work(struct peer *peer, const Pb__Work *work, uint64_t begin_ns);

/* The lane's newest step has been waiting for this peer. */
void tracing_note_wait(struct peer *peer);

int slots_create(struct lane *lane);
void slots_destroy(struct lane *lane);

/* Closes each chunk's steps, as far as they are complete. */
void slots_sweep(struct lane *lane);

/* Settles the gradients that lie in the peer's arena, which is about to go away. */
void slots_release(struct lane *lane, struct peer *peer);

bool slot_awaits(const struct lane *lane, const struct slot *slot, const struct peer *peer);

/* Whether adding the peer's gradient now keeps the order of ranks, where the job asks for that. */
bool slot_is_turn(struct lane *lane, struct slot *slot, const struct peer *peer);

/* `gradient` is in the peer's block or arena. */
void slot_push(struct lane *lane, struct slot *slot, struct peer *peer, uint64_t step,
               struct term gradient, double rate);

/* Queues the value for the peer, if it has granted that and the value is new enough. */
void slot_offer(struct lane *lane, struct slot *slot, struct peer *peer);

void slot_publish(const struct lane *lane, const struct slot *slot, struct peer *peer);

/* The chunk is at the snapshot's step. The second keeps it for that now, if it has not been. */
void slot_ripen(struct lane *lane, struct slot *slot);
void slot_copy(struct lane *lane, struct slot *slot);

/* Whether a snapshot needs the chunk to stay as it is. */
bool slot_is_pinned(const struct lane *lane, const struct slot *slot);

/* Before the chunk changes: nobody's channel reads it any more. */
void slot_evict_readers(struct lane *lane, struct slot *slot);

/* The peer is done with the frame in its block, and gets another block if slots keep that one. */
void peer_end_frame(struct peer *peer);

/* The peer's channel reads the slot's chunk from where it lies; then no longer any. */
void peer_begin_sending(struct peer *peer, uint32_t index);
void peer_end_sending(struct peer *peer);

/* Get and Put, as a channel's `route` and `receive`, and from its `drained`. */
void *transfers_route_put(struct peer *peer, const struct frame *frame, struct error *error);
int transfers_receive_from(struct peer *peer, const struct frame *frame, struct error *error);
void transfers_send_got(struct peer *peer);

static inline bool peer_narrows(const struct peer *peer, const struct chunk *chunk)
{
    return peer->lane->spec->wire && !peer->exact && chunk_narrows(chunk);
}

#endif
