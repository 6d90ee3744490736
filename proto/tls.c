#include "proto/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "proto/base/util.h"

#define RECORD_BYTES SSL3_RT_MAX_PLAIN_LENGTH

/* Smaller ranges are copied together, which costs less than a record for each. */
#define SMALLEST_RECORD_BYTES (4 * KIB)

#define KEY_NAME "psd"
#define AES "TLS_AES_128_GCM_SHA256"
#define CHACHA "TLS_CHACHA20_POLY1305_SHA256"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static SSL_CTX *context; /* NULL if it cannot be made */
static BIO_METHOD *queues;

/* ---- OpenSSL's way to the queues */

static int write_queue(BIO *bio, const char *bytes, size_t size, size_t *written)
{
    struct tls *tls = BIO_get_data(bio);
    *written = byte_queue_append(&tls->sealed, bytes, size) ? size : 0;
    return *written > 0;
}

static int read_queue(BIO *bio, char *bytes, size_t size, size_t *taken)
{
    struct byte_queue *arrived = &((struct tls *)BIO_get_data(bio))->arrived;
    BIO_clear_retry_flags(bio);
    *taken = min_u64(size, byte_queue_size(arrived));
    if (*taken == 0) {
        BIO_set_retry_read(bio);
        return 0;
    }
    memcpy(bytes, arrived->bytes + arrived->start, *taken);
    byte_queue_skip(arrived, *taken);
    return 1;
}

static long control_queues(BIO *bio UNUSED, int command, long number UNUSED, void *pointer UNUSED)
{
    return command == BIO_CTRL_FLUSH;
}

/* ---- The key */

/* The cipher only names the key's hash, which both of ours share. */
static SSL_SESSION *session_of_key(SSL *ssl)
{
    static const uint8_t aes_code[] = {0x13, 0x01};
    const struct tls *tls = BIO_get_data(SSL_get_rbio(ssl));
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, tls->key, sizeof tls->key) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_code)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *hash UNUSED, const uint8_t **name, size_t *name_size,
                     SSL_SESSION **session)
{
    *name = (const uint8_t *)KEY_NAME;
    *name_size = strlen(KEY_NAME);
    *session = session_of_key(ssl);
    return *session != NULL;
}

static int find_key(SSL *ssl, const uint8_t *name UNUSED, size_t name_size UNUSED,
                    SSL_SESSION **session)
{
    *session = session_of_key(ssl);
    return *session != NULL;
}

/* ---- Setting up */

static bool cpu_has_aes(void)
{
#if defined(__x86_64__)
    return __builtin_cpu_supports("aes");
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_AES;
#else
    return false;
#endif
}

/* Overrides what openssl.cnf may have set. ChaCha20 is chosen if either end prefers it. */
static bool configure(SSL_CTX *made)
{
    SSL_CTX_clear_options(made, UINT64_MAX);
    SSL_CTX_set_options(made, SSL_OP_NO_TICKET | SSL_OP_NO_COMPRESSION |
                                  SSL_OP_CIPHER_SERVER_PREFERENCE | SSL_OP_PRIORITIZE_CHACHA);
    SSL_CTX_set_security_level(made, 2);
    SSL_CTX_set_verify(made, SSL_VERIFY_NONE, NULL); /* a handshake without the key is refused */
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(made, offer_key);
    SSL_CTX_set_psk_find_session_callback(made, find_key);
    return SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(made, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(made, cpu_has_aes() ? AES ":" CHACHA : CHACHA ":" AES) &&
           SSL_CTX_set1_groups_list(made, "X25519") && SSL_CTX_set_num_tickets(made, 0) &&
           SSL_CTX_set_max_early_data(made, 0) && SSL_CTX_set_recv_max_early_data(made, 0) &&
           SSL_CTX_set_block_padding(made, 0);
}

static void make_context(void)
{
    OSSL_LIB_CTX *library = crypto_enter();
    if (!library)
        return;
    SSL_CTX *made = SSL_CTX_new_ex(library, NULL, TLS_method());
    queues = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "psd's queues");
    if (made && configure(made) && queues && BIO_meth_set_write_ex(queues, write_queue) &&
        BIO_meth_set_read_ex(queues, read_queue) && BIO_meth_set_ctrl(queues, control_queues))
        context = made;
    else
        SSL_CTX_free(made);
    crypto_leave();
}

static bool connect_to_queues(struct tls *tls, bool server)
{
    tls->ssl = SSL_new(context);
    BIO *bio = tls->ssl ? BIO_new(queues) : NULL;
    if (!bio)
        return false;
    BIO_set_data(bio, tls);
    SSL_set_bio(tls->ssl, bio, bio);
    if (server)
        SSL_set_accept_state(tls->ssl);
    else
        SSL_set_connect_state(tls->ssl);
    return true;
}

struct tls *tls_create(bool server, const uint8_t key[KEY_BYTES])
{
    pthread_once(&once, make_context);
    struct tls *tls = context ? calloc(1, sizeof *tls) : NULL;
    bool made = false;
    if (tls && crypto_enter()) {
        memcpy(tls->key, key, sizeof tls->key);
        made = connect_to_queues(tls, server);
        crypto_leave();
    }
    if (made)
        return tls;
    tls_free(tls);
    return NULL;
}

void tls_free(struct tls *tls)
{
    if (!tls)
        return;
    if (crypto_enter()) {
        SSL_free(tls->ssl);
        crypto_leave();
    }
    explicit_bzero(tls->key, sizeof tls->key);
    free(tls->sealed.bytes);
    free(tls->arrived.bytes);
    free(tls);
}

/* ---- Running */

static bool enter(struct tls *tls)
{
    if (!tls->failure && !crypto_enter())
        tls->failure = "this program is exiting";
    return !tls->failure;
}

/* After a call that did not succeed. The peer has proved that it holds the secret, so whatever
 * OpenSSL objects to was done on the way. */
static void note_stop(struct tls *tls)
{
    int kind = SSL_get_error(tls->ssl, 0);
    unsigned long code = ERR_peek_last_error();
    if (kind == SSL_ERROR_WANT_READ)
        return;
    if (kind != SSL_ERROR_SSL || ERR_FATAL_ERROR(code))
        tls->failure = CRYPTO_FAILURE;
    else if (ERR_GET_LIB(code) == ERR_LIB_SSL && ERR_GET_REASON(code) >= SSL_AD_REASON_OFFSET)
        tls->failure = "encrypted bytes to it were damaged on the way";
    else
        tls->failure = "encrypted bytes from it were damaged on the way";
}

bool tls_shake_hands(struct tls *tls)
{
    if (!enter(tls))
        return false;
    bool done = SSL_do_handshake(tls->ssl) == 1;
    if (!done)
        note_stop(tls);
    else if (!SSL_session_reused(tls->ssl))
        tls->failure = "it began TLS without the secret";
    crypto_leave();
    if (done)
        explicit_bzero(tls->key, sizeof tls->key);
    return done && !tls->failure;
}

static bool seal_record(struct tls *tls, const void *bytes, size_t size)
{
    if (tls->records == TLS_RECORDS_PER_KEY) {
        tls->records = 0;
        if (!SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED))
            return false;
    }
    tls->records++;
    return SSL_write_ex(tls->ssl, bytes, size, &(size_t){0});
}

/* Takes the next record's bytes from `plain`: where they lie, or else copied to `joined`. */
static struct iovec next_record(struct spans *plain, uint8_t joined[RECORD_BYTES])
{
    struct iovec record = {plain->parts->iov_base, min_u64(plain->parts->iov_len, RECORD_BYTES)};
    if (record.iov_len >= SMALLEST_RECORD_BYTES || plain->count == 1) {
        spans_advance(plain, record.iov_len);
        return record;
    }
    size_t size = 0;
    while (plain->count > 0 && plain->parts->iov_len <= RECORD_BYTES - size) {
        memcpy(joined + size, plain->parts->iov_base, plain->parts->iov_len);
        size += plain->parts->iov_len;
        plain->parts++;
        plain->count--;
    }
    return (struct iovec){joined, size};
}

size_t tls_seal(struct tls *tls, struct spans plain)
{
    if (!enter(tls))
        return 0;
    uint8_t joined[RECORD_BYTES];
    size_t size = 0;
    while (plain.count > 0 && size < TLS_BATCH_BYTES && !tls->failure) {
        struct iovec record = next_record(&plain, joined);
        if (!seal_record(tls, record.iov_base, record.iov_len))
            tls->failure = CRYPTO_FAILURE;
        size += record.iov_len;
    }
    crypto_leave();
    return size;
}

size_t tls_open(struct tls *tls, struct spans *plain)
{
    if (!enter(tls))
        return 0;
    size_t size = 0;
    while (plain->count > 0 && tls_has_input(tls) && !tls->failure) {
        size_t opened = 0;
        if (!SSL_read_ex(tls->ssl, plain->parts->iov_base, plain->parts->iov_len, &opened))
            note_stop(tls);
        tls->holds_more = SSL_pending(tls->ssl) > 0;
        spans_advance(plain, opened);
        size += opened;
    }
    crypto_leave();
    return size;
}
