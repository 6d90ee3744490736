#include "proto/handshake.h"

#include <openssl/crypto.h>
#include <string.h>

#define CHECK_BYTES 8

static int give_up(struct handshake *handshake, const char *reason, struct error *error)
{
    handshake->loss = LOSS_BROKEN;
    return error_set(error, "%s", reason);
}

/* Both ends learn the same reason. */
static int reject(struct handshake *handshake, enum loss loss, struct error *reason)
{
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = reason->text;
    refusal.permanent = loss == LOSS_REJECTED;
    refusal.of_secret = loss == LOSS_SECRET;
    handshake->hooks->send(handshake, &refusal.base);
    handshake->loss = loss;
    return -1;
}

/* ---- Proofs */

/* Once all is said. Each result has its own number, so that a proof cannot be reflected. */
static bool derive_keys(struct handshake *handshake)
{
    struct {
        uint8_t number, shared[KEY_BYTES];
        struct transcript said;
    } input = {.said = handshake->said};
    uint8_t *results[] = {handshake->derived.proofs[SIDE_CLIENT],
                          handshake->derived.proofs[SIDE_SERVER], handshake->derived.tls};
    bool done = crypto_agree(input.shared, handshake->private_key,
                             handshake->said.nonces[!handshake->side]);
    for (; done && input.number < COUNT_OF(results); input.number++)
        done = crypto_hmac(results[input.number], handshake->secret->key, &input, sizeof input);
    explicit_bzero(input.shared, sizeof input.shared);
    explicit_bzero(handshake->private_key, sizeof handshake->private_key);
    return done;
}

/* Needs no secret, so it tells a changed byte from another secret. */
static bool compute_check(const struct transcript *said, const uint8_t mac[KEY_BYTES],
                          uint8_t check[KEY_BYTES])
{
    uint8_t input[sizeof *said + KEY_BYTES];
    memcpy(mempcpy(input, said, sizeof *said), mac, KEY_BYTES);
    return crypto_sha256(check, input, sizeof input);
}

static bool is_intact(const struct transcript *said, const Pb__Proof *proof)
{
    uint8_t check[KEY_BYTES];
    return proof->mac.len == KEY_BYTES && proof->check.len == CHECK_BYTES &&
           proof->plain == said->plain && proof->lanes == said->lanes &&
           compute_check(said, proof->mac.data, check) &&
           memcmp(check, proof->check.data, CHECK_BYTES) == 0;
}

static bool send_proof(struct handshake *handshake)
{
    uint8_t check[KEY_BYTES];
    Pb__Proof proof = PB__PROOF__INIT;
    proof.mac = (ProtobufCBinaryData){KEY_BYTES, handshake->derived.proofs[handshake->side]};
    proof.check = (ProtobufCBinaryData){CHECK_BYTES, check};
    proof.plain = handshake->said.plain;
    proof.lanes = handshake->said.lanes = handshake->lanes;
    if (!compute_check(&handshake->said, proof.mac.data, check))
        return false;
    handshake->hooks->send(handshake, &proof.base);
    return true;
}

static bool prove(struct handshake *handshake)
{
    return send_proof(handshake) &&
           (handshake->said.plain ||
            handshake->hooks->begin_tls(handshake, handshake->derived.tls));
}

static int reject_secret(struct handshake *handshake, struct error *error)
{
    bool users = handshake->said.by_default[SIDE_CLIENT] && handshake->said.by_default[SIDE_SERVER];
    error_format(
        error, users
                   ? "it does not hold this user's secret"
                   : "psd and its client hold different secrets; give both the same --secret-file");
    return reject(handshake, users ? LOSS_SECRET : LOSS_REJECTED, error);
}

static int receive_proof(struct handshake *handshake, const Pb__Proof *proof, const char *route,
                         struct error *error)
{
    bool server = handshake->side == SIDE_SERVER;
    if (server)
        handshake->said.plain = proof->plain && *route;
    else
        handshake->said.lanes = (uint8_t)min_u64(proof->lanes, MAX_LANES);
    if (!is_intact(&handshake->said, proof) || (server && !derive_keys(handshake)))
        return give_up(handshake, DAMAGED_HANDSHAKE, error);
    if (CRYPTO_memcmp(proof->mac.data, handshake->derived.proofs[!handshake->side], KEY_BYTES) != 0)
        return reject_secret(handshake, error);
    bool plain = handshake->said.plain;
    bool ready = !server || prove(handshake);
    explicit_bzero(&handshake->derived, sizeof handshake->derived);
    if (!ready)
        return give_up(handshake, CRYPTO_FAILURE, error);
    if (!plain)
        handshake->hooks->turn_to_tls(handshake);
    handshake->awaited = plain ? HANDSHAKE_DONE : HANDSHAKE_TLS;
    return 0;
}

/* ---- Hellos */

static void note_hello(struct transcript *said, enum side side, const Pb__Hello *hello)
{
    memcpy(said->nonces[side], hello->nonce.data, KEY_BYTES);
    said->by_default[side] = hello->by_default;
    if (side == SIDE_SERVER)
        memcpy(said->route, hello->route, strnlen(hello->route, sizeof said->route - 1));
}

static bool send_hello(struct handshake *handshake, const char *route)
{
    uint8_t public_key[KEY_BYTES];
    Pb__Hello hello = PB__HELLO__INIT;
    hello.version = PROTOCOL_VERSION;
    if (handshake->secret) {
        if (!crypto_random(handshake->private_key) ||
            !crypto_public_key(public_key, handshake->private_key))
            return false;
        hello.nonce = (ProtobufCBinaryData){KEY_BYTES, public_key};
        hello.by_default = handshake->secret->by_default;
        hello.route = (char *)route;
        note_hello(&handshake->said, handshake->side, &hello);
    }
    handshake->hooks->send(handshake, &hello.base);
    return true;
}

static int check_hello(const struct handshake *handshake, const Pb__Hello *hello,
                       struct error *error)
{
    bool server = handshake->side == SIDE_SERVER;
    if (hello->version != PROTOCOL_VERSION)
        return error_set(
            error, "psd speaks protocol %u and its client %u; install the same release on both",
            server ? PROTOCOL_VERSION : hello->version, server ? hello->version : PROTOCOL_VERSION);
    if (hello->nonce.len != (handshake->secret ? KEY_BYTES : 0))
        return error_set(error, "only %s has a secret; give --secret-file none to both, or neither",
                         server == (handshake->secret != NULL) ? "psd, not its client,"
                                                               : "the client, not psd,");
    return 0;
}

static int receive_hello(struct handshake *handshake, const Pb__Hello *hello, const char *route,
                         struct error *error)
{
    bool server = handshake->side == SIDE_SERVER;
    if (check_hello(handshake, hello, error) < 0)
        return reject(handshake, LOSS_REJECTED, error);
    if (server && !send_hello(handshake, route))
        return give_up(handshake, CRYPTO_FAILURE, error);
    handshake->awaited = handshake->secret ? HANDSHAKE_PROOF : HANDSHAKE_DONE;
    if (handshake->secret)
        note_hello(&handshake->said, server ? SIDE_CLIENT : SIDE_SERVER, hello);
    if (server || !handshake->secret)
        return 0;
    /* Through a proxy or a tunnel the ends see different routes, even if both see loopback. */
    handshake->said.plain = *route && strcmp(route, handshake->said.route) == 0;
    if (!derive_keys(handshake))
        return give_up(handshake, DAMAGED_HANDSHAKE, error);
    return prove(handshake) ? 0 : give_up(handshake, CRYPTO_FAILURE, error);
}

bool handshake_start(struct handshake *handshake, const struct handshake_hooks *hooks,
                     enum side side, struct secret *secret)
{
    *handshake = (struct handshake){HANDSHAKE_HELLO, hooks, .side = side, .secret = secret};
    return side == SIDE_SERVER || send_hello(handshake, "");
}

int handshake_receive(struct handshake *handshake, const void *header, const char *route,
                      struct error *error)
{
    return handshake->awaited == HANDSHAKE_HELLO ? receive_hello(handshake, header, route, error)
                                                 : receive_proof(handshake, header, route, error);
}
