/* One end of a TLS 1.3 connection with a pre-shared key, without I/O: plain bytes are sealed into
 * one queue, and opened from another. One thread uses it at a time, and that may change. */
#pragma once

#include "proto/bounds.h"
#include "proto/buffers.h"
#include "proto/crypto.h"

/* About this much is sealed for one write, or taken by one read. */
#define TLS_BATCH_BYTES (128 * KIB)

/* At most 1 GiB, and far below the 2^24 records that AES-GCM allows. */
#define TLS_RECORDS_PER_KEY 65536

struct tls {
    struct byte_queue sealed;  /* for the peer */
    struct byte_queue arrived; /* from the peer */
    const char *failure;       /* static. Nothing more is sealed or opened, but an alert may wait */

    SSL *ssl;
    uint8_t key[KEY_BYTES]; /* until the handshake is done */
    uint32_t records;       /* sealed under the present key */
    bool holds_more;        /* of a record that was opened in part */
};

/* NULL if OpenSSL fails. */
struct tls *tls_create(bool server, const uint8_t key[KEY_BYTES]);

/* `tls` may be NULL. */
void tls_free(struct tls *tls);

/* Goes on with the handshake, and says whether it is done. Only then may the rest be called. */
bool tls_shake_hands(struct tls *tls);

/* Seals a batch from the start of `plain`, whose list it uses up. Returns how many bytes it took.
 */
size_t tls_seal(struct tls *tls, struct spans plain);

/* Fills and advances `plain` as far as it can, and returns by how much. OpenSSL decrypts a record
 * in a buffer of its own, so only bytes that have passed its check are written. */
size_t tls_open(struct tls *tls, struct spans *plain);

static inline bool tls_has_input(const struct tls *tls)
{
    return tls->holds_more || byte_queue_size(&tls->arrived) > 0;
}
