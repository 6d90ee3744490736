/* OpenSSL's primitives, in a library context of our own. A host program's use of OpenSSL, its forks
 * and its exit neither disturb them nor are disturbed. Any thread may call, but not while it holds
 * forks. Each function returns false if OpenSSL fails. */
#pragma once

#include <openssl/types.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KEY_BYTES 32
#define CRYPTO_FAILURE "OpenSSL has failed, or is out of memory"

/* These surround every call of OpenSSL, and do not nest. In between, no thread forks, OpenSSL is
 * not cleaned up, and no lock may be taken. crypto_leave() forgets the errors that were raised, and
 * is not called after NULL. */
OSSL_LIB_CTX *crypto_enter(void);
void crypto_leave(void);

/* From the kernel. */
bool crypto_random(uint8_t bits[KEY_BYTES]);

bool crypto_sha256(uint8_t digest[KEY_BYTES], const void *bytes, size_t size);
bool crypto_hmac(uint8_t mac[KEY_BYTES], const uint8_t key[KEY_BYTES], const void *bytes,
                 size_t size);

/* A key from text that might be guessed. By design it takes 16 MiB and a twentieth of a second. */
bool crypto_stretch(uint8_t key[KEY_BYTES], const void *text, size_t size);

/* X25519, where any random bits are a private key. */
bool crypto_public_key(uint8_t public_key[KEY_BYTES], const uint8_t private_key[KEY_BYTES]);
bool crypto_agree(uint8_t shared[KEY_BYTES], const uint8_t private_key[KEY_BYTES],
                  const uint8_t peer_key[KEY_BYTES]);
