#include "proto/handshake.h"

#include <openssl/crypto.h>
#include <string.h>

#include "proto/channel.h"

#define CHECK_BYTES 8

/* Both ends learn the same reason. */
static void reject(struct channel *channel, enum loss loss, const char *reason)
{
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = (char *)reason;
    refusal.permanent = loss == LOSS_REJECTED;
    refusal.of_secret = loss == LOSS_SECRET;
    channel_send(channel, &refusal.base);
    channel_lose(channel, loss, reason);
}

static void finish(struct channel *channel)
{
    channel->handshake.stage = HANDSHAKE_DONE;
    if (channel->handler->opened)
        channel->handler->opened(channel->owner);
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
           proof->plain == said->plain && compute_check(said, proof->mac.data, check) &&
           memcmp(check, proof->check.data, CHECK_BYTES) == 0;
}

static bool send_proof(struct channel *channel)
{
    struct handshake *handshake = &channel->handshake;
    uint8_t check[KEY_BYTES];
    Pb__Proof proof = PB__PROOF__INIT;
    proof.mac = (ProtobufCBinaryData){KEY_BYTES, handshake->derived.proofs[handshake->side]};
    proof.check = (ProtobufCBinaryData){CHECK_BYTES, check};
    proof.plain = handshake->said.plain;
    if (!compute_check(&handshake->said, proof.mac.data, check))
        return false;
    channel_send(channel, &proof.base);
    return true;
}

static void reject_secret(struct channel *channel)
{
    const bool *by_default = channel->handshake.said.by_default;
    if (by_default[SIDE_CLIENT] && by_default[SIDE_SERVER])
        reject(channel, LOSS_SECRET, "it does not hold this user's secret");
    else
        reject(channel, LOSS_REJECTED,
               "psd and its client hold different secrets; give both the same --secret-file");
}

static void accept_proof(struct channel *channel)
{
    struct handshake *handshake = &channel->handshake;
    bool plain = handshake->said.plain;
    bool ready = (handshake->side == SIDE_CLIENT || send_proof(channel)) &&
                 (plain || channel_encrypt(channel, handshake->derived.tls));
    explicit_bzero(&handshake->derived, sizeof handshake->derived);
    if (!ready) {
        channel_lose(channel, LOSS_BROKEN, CRYPTO_FAILURE);
    } else if (plain) {
        finish(channel);
    } else {
        handshake->stage = HANDSHAKE_TLS;
        handshake_continue(channel);
    }
}

static void receive_proof(struct channel *channel, const Pb__Proof *proof)
{
    struct handshake *handshake = &channel->handshake;
    bool server = handshake->side == SIDE_SERVER;
    if (server)
        handshake->said.plain = proof->plain && *channel->route;
    if (!is_intact(&handshake->said, proof) || (server && !derive_keys(handshake)))
        channel_lose(channel, LOSS_BROKEN, DAMAGED_HANDSHAKE);
    else if (CRYPTO_memcmp(proof->mac.data, handshake->derived.proofs[!handshake->side],
                           KEY_BYTES) != 0)
        reject_secret(channel);
    else
        accept_proof(channel);
}

/* ---- Hellos */

static void note_hello(struct transcript *said, enum side side, const Pb__Hello *hello)
{
    memcpy(said->nonces[side], hello->nonce.data, KEY_BYTES);
    said->by_default[side] = hello->by_default;
    if (side == SIDE_SERVER)
        memcpy(said->route, hello->route, strnlen(hello->route, sizeof said->route - 1));
}

static void send_hello(struct channel *channel)
{
    struct handshake *handshake = &channel->handshake;
    uint8_t public_key[KEY_BYTES];
    Pb__Hello hello = PB__HELLO__INIT;
    hello.version = PROTOCOL_VERSION;
    if (handshake->secret) {
        if (!crypto_random(handshake->private_key) ||
            !crypto_public_key(public_key, handshake->private_key)) {
            channel_break(channel, CRYPTO_FAILURE);
            return;
        }
        hello.nonce = (ProtobufCBinaryData){KEY_BYTES, public_key};
        hello.by_default = handshake->secret->by_default;
        if (handshake->side == SIDE_SERVER)
            hello.route = channel->route;
        note_hello(&handshake->said, handshake->side, &hello);
    }
    channel_send(channel, &hello.base);
}

/* Through a proxy or a tunnel the ends see different routes, even if both see loopback. */
static void answer_server(struct channel *channel)
{
    struct transcript *said = &channel->handshake.said;
    said->plain = *channel->route && strcmp(channel->route, said->route) == 0;
    if (!derive_keys(&channel->handshake) || !send_proof(channel))
        channel_lose(channel, LOSS_BROKEN, DAMAGED_HANDSHAKE);
}

static void receive_hello(struct channel *channel, const Pb__Hello *hello)
{
    struct handshake *handshake = &channel->handshake;
    bool server = handshake->side == SIDE_SERVER;
    struct error reason;
    if (hello->version != PROTOCOL_VERSION) {
        error_format(
            &reason, "psd speaks protocol %u and its client %u; install the same release on both",
            server ? PROTOCOL_VERSION : hello->version, server ? hello->version : PROTOCOL_VERSION);
        reject(channel, LOSS_REJECTED, reason.text);
        return;
    }
    if (hello->nonce.len != (handshake->secret ? KEY_BYTES : 0)) {
        bool server_has_it = server == (handshake->secret != NULL);
        error_format(&reason, "only %s has a secret; give --secret-file none to both, or neither",
                     server_has_it ? "psd, not its client," : "the client, not psd,");
        reject(channel, LOSS_REJECTED, reason.text);
        return;
    }
    if (server)
        send_hello(channel);
    if (!handshake->secret) {
        finish(channel);
        return;
    }
    note_hello(&handshake->said, server ? SIDE_CLIENT : SIDE_SERVER, hello);
    handshake->stage = HANDSHAKE_PROOF;
    if (!server)
        answer_server(channel);
}

/* ---- For the channel */

void handshake_start(struct channel *channel, enum side side, struct secret *secret)
{
    channel->handshake =
        (struct handshake){.stage = HANDSHAKE_HELLO, .side = side, .secret = secret};
    if (side == SIDE_CLIENT)
        send_hello(channel);
}

int handshake_receive(struct channel *channel, const struct frame *frame, struct error *error)
{
    if (channel->handshake.stage == HANDSHAKE_HELLO && frame->type == MESSAGE_HELLO)
        receive_hello(channel, frame->header);
    else if (channel->handshake.stage == HANDSHAKE_PROOF && frame->type == MESSAGE_PROOF)
        receive_proof(channel, frame->header);
    else
        return frame_unexpected(frame, error);
    return 0;
}

bool handshake_continue(struct channel *channel)
{
    if (tls_shake_hands(channel->tls))
        finish(channel);
    else if (channel->tls->failure)
        channel_lose(channel, LOSS_BROKEN, channel->tls->failure);
    return !channel->closed && channel->handshake.stage == HANDSHAKE_DONE;
}
