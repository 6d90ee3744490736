/* One end of a connection, as a state machine without I/O: bytes in, frames out, and back.
 *
 * A shell (a socket, or a simulated wire) owns the channel and moves its bytes. A core handles its
 * frames. Only the shell's calls reach the handler, so a core is never entered from within itself.
 * One thread uses a channel at a time, but see `claim`.
 *
 * A frame is "psd", a type byte, the sizes of header and payload as little-endian 32-bit numbers, a
 * protobuf header and a raw payload. Where the handshake turns to TLS, the shell moves its records,
 * and neither it nor the core sees a difference. */
#pragma once

#include <stdbool.h>
#include <sys/uio.h>

#include "proto/base/error.h"
#include "proto/buffers.h"
#include "proto/handshake.h"
#include "proto/message.h"
#include "proto/scratch.h"
#include "proto/tls.h"

#define FRAME_PREFIX_BYTES 12
#define FRAME_LATER 1
#define CHANNEL_MAX_OUTPUTS (MAX_FRAME_CHUNKS + 2)

struct frame {
    enum message_type type;
    const void *header; /* the Pb__ message of that type */
    uint8_t *payload;
    size_t payload_size;
};

struct channel_handler {
    /* The handshake is done, and frames may be sent. May be NULL. */
    void (*opened)(void *owner);

    /* Checks a header, and says where its payload goes, or NULL with an error. Without this
     * function, payloads go to a buffer of the channel's. */
    void *(*route)(void *owner, const struct frame *frame, struct error *error);

    /* Returns 0, -1 for nonsense, or FRAME_LATER to stop reading until channel_resume(), which
     * delivers the frame again. The frame is valid until this returns. */
    int (*receive)(void *owner, const struct frame *frame, struct error *error);

    /* All output has gone, so this is the moment to choose what goes next. May be NULL. */
    void (*drained)(void *owner);

    /* The channel is closed, and must not be used again. Not called after channel_close(). */
    void (*lost)(void *owner, enum loss loss, const char *reason);
};

/* Ranges of memory that are sent from, or received into, where they lie. */
struct gather {
    struct iovec parts[MAX_FRAME_CHUNKS];
    unsigned count;
    size_t size;
};

struct channel {
    /* Set by the shell. */
    void (*changed)(struct channel *channel); /* asks for channel_dispatch() and channel_output() */
    char peer[80];                            /* its address */
    /* Both addresses and a hash that names the host, as the peer would write them too, if the
     * connection seems to stay within this host. Otherwise empty. */
    char route[ROUTE_BYTES];
    /* Optional. Surrounds the cipher's work, for which the core's lock is not needed. */
    void (*ciphering)(struct channel *channel, bool begins);
    /* Optional, where a core may call while the shell moves bytes on another thread. Returns when
     * that read, write or cipher has ended. The shell reports it only after the core's call. */
    void (*claim)(const struct channel *channel);
    /* Of the way to another host, and otherwise 0: the shortest round trip, and what it lately
     * carried away while there was something to send. */
    uint32_t round_trip_us;
    uint64_t bytes_per_ms;
    /* Optional. Moves the connection to RDMA, where it goes on in the clear. A client's is called
     * without a frame after the handshake, and `opened` waits for the answer. Each end's is called
     * with the peer's Rdma frame, if that is the first, and loses the channel if it fails. */
    void (*divert)(struct channel *channel, const Pb__Rdma *theirs);
    uint8_t *shared; /* the peer's arenas, if they are mapped here */
    size_t shared_size;
    bool muffled;         /* for now, output is only what is queued: `drained` is not called */
    const char *dialling; /* what holds up the connection. The shell limits that wait, which is not
                           * the peer's silence */

    bool turned_away; /* the dial failed because the host is there, and nobody has the port */

    /* Set with channel_start() or channel_adopt(). */
    const struct channel_handler *handler;
    void *owner;

    struct handshake handshake;
    struct tls *tls;      /* NULL in the clear */
    struct tls *next_tls; /* a client's, which has begun while the server's Proof is awaited */
    bool closed, paused;
    bool heard;         /* bytes, or under TLS a record, since the silence was last counted */
    uint64_t silent_ms; /* as channel_count_silence() last gave it */
    const char *broken; /* why output failed, until the loss is reported */

    struct byte_queue in;
    struct iovec room; /* that was last offered in a queue */
    struct scratch scratch;
    struct frame frame;    /* header is NULL between frames */
    struct spans unfilled; /* of its payload */
    struct iovec whole_payload;
    uint8_t *own_payload;

    struct byte_queue out;
    struct spans lent; /* the unsent rest of a gather */
    size_t lent_after; /* this many bytes of `out` go before it */
    uint8_t *spill;
    size_t spill_capacity;
};

/* ---- For cores */

/* Begins the handshake. `secret` is NULL or outlives the channel. */
void channel_start(struct channel *channel, enum side side, struct secret *secret,
                   const struct channel_handler *handler, void *owner);

/* Of a client's, between its handshake and `opened`. */
static inline bool channel_is_diverting(const struct channel *channel)
{
    return channel->handshake.awaited == HANDSHAKE_DONE && channel->divert;
}

static inline bool channel_is_open(const struct channel *channel)
{
    return channel->handshake.awaited == HANDSHAKE_DONE && !channel->divert;
}

/* For a server's Proof, after channel_start(). */
static inline void channel_tell_lanes(struct channel *channel, uint32_t lanes)
{
    channel->handshake.lanes = (uint8_t)lanes;
}

/* What the server's Proof told, or 0. */
static inline uint32_t channel_lanes(const struct channel *channel)
{
    return channel->handshake.said.lanes;
}

/* Changes the handler of a channel that has carried no frame. It may be open already. */
void channel_hand_on(struct channel *channel, const struct channel_handler *handler, void *owner);

/* Takes over a connection whose handshake another channel did. */
void channel_adopt(struct channel *channel, const struct channel_handler *handler, void *owner);

/* Sending cannot fail. If memory runs out, or the peer has long stopped reading, the channel is
 * reported lost afterwards. */
void channel_send(struct channel *channel, const ProtobufCMessage *header);
void channel_send_copy(struct channel *channel, const ProtobufCMessage *header, const void *payload,
                       size_t size);

void channel_send_packed(struct channel *channel, const ProtobufCMessage *header,
                         const ProtobufCMessage *payload);

/* Only from `drained`. The gather and its memory are lent until the next `drained`, or until
 * channel_spill() or the close. */
void channel_send_gather(struct channel *channel, const ProtobufCMessage *header,
                         struct gather *gather);

/* Only from `route`, which returns the result: the payload goes to these ranges, which are as long
 * as it. The gather is lent until the frame is received. */
void *channel_scatter(struct channel *channel, struct gather *gather);

/* Copies what is unsent of the lent memory, so that it may change. */
void channel_spill(struct channel *channel);

static inline void channel_claim(const struct channel *channel)
{
    if (channel->claim)
        channel->claim(channel);
}

/* What is queued and unsent, lent memory and a sealed batch aside. */
static inline size_t channel_backlog_bytes(const struct channel *channel)
{
    return byte_queue_size(&channel->out);
}

static inline bool channel_is_drained(const struct channel *channel)
{
    channel_claim(channel);
    return channel_backlog_bytes(channel) == 0 && channel->lent.count == 0 &&
           !(channel->tls && byte_queue_size(&channel->tls->sealed) > 0);
}

/* Asks for a call of `drained`. */
static inline void channel_wake(struct channel *channel)
{
    channel->changed(channel);
}

/* Once a tick, `awake_ms` after the last: returns for how long the peer has been silent. The count
 * starts anew while the shell still dials, and whenever the core says that the peer is `excused`.
 */
static inline uint64_t channel_count_silence(struct channel *channel, uint64_t awake_ms,
                                             bool excused)
{
    excused |= channel->heard || channel->dialling;
    channel->heard = false;
    return channel->silent_ms = excused ? 0 : channel->silent_ms + awake_ms;
}

void channel_resume(struct channel *channel);

/* The shell sends what it can of the queued frames, and frees the channel. */
void channel_close(struct channel *channel);

/* Has it reported lost later. `reason` is static. */
void channel_break(struct channel *channel, const char *reason);

/* Closes, and tells the peer why. */
void channel_refuse(struct channel *channel, bool permanent, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* The error for a frame that has no place here. Returns -1. */
int frame_unexpected(const struct frame *frame, struct error *error);

void gather_add(struct gather *gather, const void *bytes, size_t size);

/* ---- For shells. A channel starts as zeros. */

/* Where the next bytes go. None while the channel is not reading. */
struct spans channel_input(struct channel *channel);
void channel_received(struct channel *channel, size_t size);

/* Delivers one frame if there is one, and says whether to call again. */
bool channel_dispatch(struct channel *channel);

/* Fills `parts` with the bytes to send next, and returns how many there are. */
unsigned channel_output(struct channel *channel, struct iovec parts[CHANNEL_MAX_OUTPUTS]);
void channel_sent(struct channel *channel, size_t size);

/* Gives a new channel the connection of `from`, between two frames, with all that waits in it. */
void channel_move(struct channel *to, struct channel *from);

void channel_lose(struct channel *channel, enum loss loss, const char *reason);
void channel_free(struct channel *channel);
