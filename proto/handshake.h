/* The first frames of every connection. Both ends name their protocol version and, if there is a
 * secret, prove that they hold it: the client first, so that a stranger who dials learns nothing.
 * TLS follows, unless the connection provably stays within one host. Its first record goes right
 * behind the client's proof, and tells no more than that does.
 *
 * The proofs and the key for TLS come from the secret, from all that was said, and from an X25519
 * exchange. So nothing that was said can be changed, and a capture is of no use for guessing. */
#pragma once

#include "proto/crypto.h"
#include "proto/message.h"
#include "proto/secret.h"

#define ROUTE_BYTES 160
#define DAMAGED_HANDSHAKE "the handshake was damaged on the way"

enum loss {
    LOSS_BROKEN,   /* closed, reset, damaged or never connected */
    LOSS_REFUSED,  /* the peer said why, and a later try may work */
    LOSS_REJECTED, /* trying again is useless */
    LOSS_SECRET,   /* the ends hold different secrets, until the user copies one's file */
    LOSS_NONSENSE, /* the peer broke the protocol */
};

enum side {
    SIDE_CLIENT,
    SIDE_SERVER,
};

/* What the ends have said, hashed as it lies. Arrays are by side. */
struct transcript {
    uint8_t nonces[2][KEY_BYTES];
    bool by_default[2];
    char route[ROUTE_BYTES]; /* the server's, padded with zeros */
    bool plain;
    uint8_t lanes; /* a hint that comes after the keys, so only the server's check covers it */
};

struct handshake;

struct handshake_hooks {
    void (*send)(struct handshake *handshake, const ProtobufCMessage *header);

    /* TLS follows the frames that were sent so far, and a client's begins at once. False if OpenSSL
     * fails. */
    bool (*begin_tls)(struct handshake *handshake, const uint8_t key[KEY_BYTES]);

    /* It follows the frames that were received so far too. */
    void (*turn_to_tls)(struct handshake *handshake);
};

struct handshake {
    enum {
        HANDSHAKE_HELLO,
        HANDSHAKE_PROOF,
        HANDSHAKE_TLS,
        HANDSHAKE_DONE,
    } awaited;
    const struct handshake_hooks *hooks;
    enum loss loss; /* after a failure */
    enum side side;
    struct secret *secret;
    uint8_t lanes; /* that a server tells those who have proved the secret */
    struct transcript said;
    uint8_t private_key[KEY_BYTES];
    struct {
        uint8_t proofs[2][KEY_BYTES]; /* by side */
        uint8_t tls[KEY_BYTES];
    } derived;
};

/* False if OpenSSL fails. */
bool handshake_start(struct handshake *handshake, const struct handshake_hooks *hooks,
                     enum side side, struct secret *secret);

/* Takes the Hello or the Proof that is awaited. `route` is the channel's. */
int handshake_receive(struct handshake *handshake, const void *header, const char *route,
                      struct error *error);

/* TLS is up, or the connection needs no handshake. */
static inline void handshake_end(struct handshake *handshake)
{
    handshake->awaited = HANDSHAKE_DONE;
}
