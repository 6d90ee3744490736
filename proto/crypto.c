#include "proto/crypto.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <sys/random.h>

/* Both ends must stretch alike, so these belong to the protocol. */
#define SCRYPT_SALT "psd secret"
#define SCRYPT_COST (1 << 14)
#define SCRYPT_BLOCKS 8
#define SCRYPT_PASSES 2

/* Whoever is inside OpenSSL reads the gate. A fork writes it, so that the child inherits none of
 * OpenSSL's locks held, and so does the host program's OPENSSL_cleanup(). */
static pthread_rwlock_t gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static OSSL_LIB_CTX *library;

static void close_gate(void)
{
    pthread_rwlock_wrlock(&gate);
}

static void open_gate(void)
{
    pthread_rwlock_unlock(&gate);
}

static void renew_gate(void)
{
    gate = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static void give_up_library(void)
{
    close_gate();
    library = NULL;
    open_gate();
}

/* Connections may outlive main(), so OpenSSL is asked not to clean up at the exit. It still does if
 * the host program started it first. */
static void open_library(void)
{
    pthread_atfork(close_gate, open_gate, renew_gate);
    close_gate();
    if (OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL) && OPENSSL_atexit(give_up_library))
        library = OSSL_LIB_CTX_new();
    open_gate();
}

OSSL_LIB_CTX *crypto_enter(void)
{
    pthread_once(&once, open_library);
    pthread_rwlock_rdlock(&gate);
    if (!library) {
        open_gate();
        return NULL;
    }
    ERR_set_mark();
    return library;
}

void crypto_leave(void)
{
    ERR_pop_to_mark();
    open_gate();
}

static bool leave_with(bool result)
{
    crypto_leave();
    return result;
}

bool crypto_random(uint8_t bits[KEY_BYTES])
{
    ssize_t size = 0;
    while ((size = getrandom(bits, KEY_BYTES, 0)) < 0 && errno == EINTR)
        continue;
    return size == KEY_BYTES;
}

bool crypto_sha256(uint8_t digest[KEY_BYTES], const void *bytes, size_t size)
{
    return crypto_enter() &&
           leave_with(EVP_Q_digest(library, "SHA256", NULL, bytes, size, digest, NULL));
}

bool crypto_hmac(uint8_t mac[KEY_BYTES], const uint8_t key[KEY_BYTES], const void *bytes,
                 size_t size)
{
    return crypto_enter() && leave_with(EVP_Q_mac(library, "HMAC", NULL, "SHA256", NULL, key,
                                                  KEY_BYTES, bytes, size, mac, KEY_BYTES, NULL));
}

bool crypto_stretch(uint8_t key[KEY_BYTES], const void *text, size_t size)
{
    return crypto_enter() &&
           leave_with(EVP_PBE_scrypt_ex(text, size, (const uint8_t *)SCRYPT_SALT,
                                        sizeof SCRYPT_SALT - 1, SCRYPT_COST, SCRYPT_BLOCKS,
                                        SCRYPT_PASSES, 0, key, KEY_BYTES, library, NULL));
}

static EVP_PKEY *load_private_key(const uint8_t key[KEY_BYTES])
{
    return EVP_PKEY_new_raw_private_key_ex(library, "X25519", NULL, key, KEY_BYTES);
}

bool crypto_public_key(uint8_t public_key[KEY_BYTES], const uint8_t private_key[KEY_BYTES])
{
    if (!crypto_enter())
        return false;
    EVP_PKEY *own = load_private_key(private_key);
    bool done = own && EVP_PKEY_get_raw_public_key(own, public_key, &(size_t){KEY_BYTES});
    EVP_PKEY_free(own);
    return leave_with(done);
}

bool crypto_agree(uint8_t shared[KEY_BYTES], const uint8_t private_key[KEY_BYTES],
                  const uint8_t peer_key[KEY_BYTES])
{
    if (!crypto_enter())
        return false;
    EVP_PKEY *own = load_private_key(private_key);
    EVP_PKEY *peer = EVP_PKEY_new_raw_public_key_ex(library, "X25519", NULL, peer_key, KEY_BYTES);
    EVP_PKEY_CTX *exchange = own && peer ? EVP_PKEY_CTX_new_from_pkey(library, own, NULL) : NULL;
    bool done = exchange && EVP_PKEY_derive_init(exchange) > 0 &&
                EVP_PKEY_derive_set_peer(exchange, peer) > 0 &&
                EVP_PKEY_derive(exchange, shared, &(size_t){KEY_BYTES}) > 0;
    EVP_PKEY_CTX_free(exchange);
    EVP_PKEY_free(peer);
    EVP_PKEY_free(own);
    return leave_with(done);
}
