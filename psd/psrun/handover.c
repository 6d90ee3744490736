#include "psd/psrun/handover.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "psd/psrun/pmix.h"

#define PUBLIC_BYTES 32

static EVP_PKEY *make_pair(void)
{
    EVP_PKEY *pair = NULL;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_id(EVP_PKEY_X25519, NULL);
    if (context && EVP_PKEY_keygen_init(context) == 1)
        EVP_PKEY_keygen(context, &pair);
    EVP_PKEY_CTX_free(context);
    return pair;
}

static int publish_key(const EVP_PKEY *pair, struct error *error)
{
    uint8_t key[PUBLIC_BYTES];
    if (!pair || EVP_PKEY_get_raw_public_key(pair, key, &(size_t){sizeof key}) != 1)
        return error_set(error, "OpenSSL cannot make an X25519 key");
    return pmix_publish("key", key, sizeof key, error);
}

/* Hides `token` from all but `task`, or undoes what that task did. Each pad is used once. */
static int apply_pad(EVP_PKEY *pair, int task, uint8_t token[TOKEN_BYTES], struct error *error)
{
    uint8_t key[PUBLIC_BYTES], agreed[PUBLIC_BYTES], pad[SHA256_DIGEST_LENGTH];
    if (pmix_read(task, "key", key, sizeof key, error) < 0)
        return -1;
    EVP_PKEY *peer = EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, NULL, key, sizeof key);
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new(pair, NULL);
    bool done = peer && context && EVP_PKEY_derive_init(context) == 1 &&
                EVP_PKEY_derive_set_peer(context, peer) == 1 &&
                EVP_PKEY_derive(context, agreed, &(size_t){sizeof agreed}) == 1 &&
                SHA256(agreed, sizeof agreed, pad);
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(peer);
    for (size_t i = 0; done && i < TOKEN_BYTES; i++)
        token[i] ^= pad[i];
    return done ? 0 : error_set(error, "cannot agree on a key with task %d", task);
}

static int give(const struct handover *own, EVP_PKEY *pair, struct error *error)
{
    if (pmix_meet(error) < 0 || publish_key(pair, error) < 0 ||
        pmix_publish("card", own->card, sizeof *own->card, error) < 0)
        return -1;
    for (int task = 1; task < own->tasks; task++) {
        char name[32];
        uint8_t token[TOKEN_BYTES];
        snprintf(name, sizeof name, "token.%d", task);
        memcpy(token, own->token, sizeof token);
        if (apply_pad(pair, task, token, error) < 0 ||
            pmix_publish(name, token, sizeof token, error) < 0)
            return -1;
    }
    return pmix_meet(error);
}

static int take(const struct handover *own, EVP_PKEY *pair, struct error *error)
{
    char name[32];
    snprintf(name, sizeof name, "token.%d", own->task);
    if (publish_key(pair, error) < 0 || pmix_meet(error) < 0 ||
        pmix_meet(error) < 0 || /* between the two, task 0 publishes */
        pmix_read(0, "card", own->card, sizeof *own->card, error) < 0 ||
        pmix_read(0, name, own->token, TOKEN_BYTES, error) < 0)
        return -1;
    own->card->text[sizeof own->card->text - 1] = '\0';
    return apply_pad(pair, 0, own->token, error);
}

/* No call of libpmix can be interrupted. */
static void give_up(int number UNUSED)
{
    static const char text[] = "psrun: error: not every task of mpirun has started psrun in time; "
                               "if they are only slow, raise --timeout\n";
    ssize_t ignored UNUSED = write(STDERR_FILENO, text, sizeof text - 1);
    _exit(EXIT_FAILURE);
}

int handover_run(const struct handover *own, uint64_t patience_ms, struct error *error)
{
    signal(SIGALRM, give_up);
    alarm((unsigned)divide_up(patience_ms, 1000));
    int result = pmix_open(error);
    if (result == 0) {
        EVP_PKEY *pair = make_pair();
        result = own->task == 0 ? give(own, pair, error) : take(own, pair, error);
        EVP_PKEY_free(pair);
        if (result == 0) /* task 0 stays until the others have read */
            result = pmix_meet(error);
        pmix_close();
    }
    alarm(0);
    signal(SIGALRM, SIG_DFL);
    return result;
}
