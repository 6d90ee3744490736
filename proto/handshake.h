/* The first frames of every connection. Both ends name their protocol version and, if there is a
 * secret, prove that they hold it: the client first, so that a stranger who dials learns nothing.
 * TLS follows, unless the connection provably stays within one host.
 *
 * The proofs and the key for TLS come from the secret, from all that was said, and from an X25519
 * exchange. So nothing that was said can be changed, and a capture is of no use for guessing. */
#ifndef PSD_PROTO_HANDSHAKE_H
#define PSD_PROTO_HANDSHAKE_H

#include "proto/crypto.h"
#include "proto/secret.h"

#define ROUTE_BYTES 160
#define DAMAGED_HANDSHAKE "the handshake was damaged on the way"

struct channel;
struct frame;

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
};

struct handshake {
    enum {
        HANDSHAKE_HELLO,
        HANDSHAKE_PROOF,
        HANDSHAKE_TLS,
        HANDSHAKE_DONE,
    } stage;
    enum side side;
    struct secret *secret;
    struct transcript said;
    uint8_t private_key[KEY_BYTES];
    struct {
        uint8_t proofs[2][KEY_BYTES]; /* by side */
        uint8_t tls[KEY_BYTES];
    } derived;
};

/* For channel.c. handshake_continue() is for HANDSHAKE_TLS, and says whether that has ended. */
void handshake_start(struct channel *channel, enum side side, struct secret *secret);
int handshake_receive(struct channel *channel, const struct frame *frame, struct error *error);
bool handshake_continue(struct channel *channel);

#endif
