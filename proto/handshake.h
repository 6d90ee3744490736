/* The first frames of every connection: both ends name their protocol version and, if there is a
 * secret, prove that they hold it by an HMAC over both ends' nonces. */
#ifndef PSD_PROTO_HANDSHAKE_H
#define PSD_PROTO_HANDSHAKE_H

#include "proto/base/error.h"

#define SECRET_BYTES 32

struct channel;
struct frame;

struct secret {
    uint8_t key[SECRET_BYTES];
};

enum side {
    SIDE_CLIENT,
    SIDE_SERVER,
};

struct handshake {
    enum {
        HANDSHAKE_HELLO,
        HANDSHAKE_PROOF,
        HANDSHAKE_DONE,
    } stage;
    enum side side;
    const struct secret *secret;
    uint8_t nonces[2][SECRET_BYTES]; /* by side */
};

/* White space around the secret, and a byte-order mark, do not count. */
int secret_read(struct secret *secret, const char *path, struct error *error);

/* For channel.c. */
void handshake_start(struct channel *channel, enum side side, const struct secret *secret);
int handshake_receive(struct channel *channel, const struct frame *frame, struct error *error);

#endif
