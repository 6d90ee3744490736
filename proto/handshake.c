#include "proto/handshake.h"

#include <ctype.h>
#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "proto/channel.h"

#define MIN_SECRET_FILE_BYTES 8
#define MAX_SECRET_FILE_BYTES 4096

static int derive_key(struct secret *secret, const uint8_t *text, size_t size)
{
    if (size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0) {
        text += 3;
        size -= 3;
    }
    while (size > 0 && isspace(text[size - 1]))
        size--;
    for (; size > 0 && isspace(*text); size--)
        text++;
    if (size < MIN_SECRET_FILE_BYTES)
        return -1;
    return crypto_hash_sha256(secret->key, text, size);
}

int secret_read(struct secret *secret, const char *path, struct error *error)
{
    if (sodium_init() < 0)
        return error_set(error, "cannot start libsodium");
    FILE *file = fopen(path, "rbe");
    if (!file)
        return error_set(error, "cannot read the secret file %s: %s", path, strerror(errno));
    uint8_t text[MAX_SECRET_FILE_BYTES + 1];
    size_t size = fread(text, 1, sizeof text, file);
    int result = 0;
    if (ferror(file))
        result = error_set(error, "cannot read the secret file %s: %s", path, strerror(errno));
    else if (size > MAX_SECRET_FILE_BYTES || derive_key(secret, text, size) < 0)
        result = error_set(error,
                           "the secret file %s must hold %d to %d bytes; make one with: head -c 32 "
                           "/dev/urandom | base64",
                           path, MIN_SECRET_FILE_BYTES, MAX_SECRET_FILE_BYTES);
    sodium_memzero(text, sizeof text);
    fclose(file);
    return result;
}

static void send_hello(struct channel *channel)
{
    struct handshake *handshake = &channel->handshake;
    Pb__Hello hello = PB__HELLO__INIT;
    hello.version = PROTOCOL_VERSION;
    if (handshake->secret) {
        hello.nonce = (ProtobufCBinaryData){SECRET_BYTES, handshake->nonces[handshake->side]};
        randombytes_buf(hello.nonce.data, hello.nonce.len);
    }
    channel_send(channel, &hello.base);
}

/* The side is part of the message, so that a proof cannot be reflected. */
static void compute_proof(const struct handshake *handshake, enum side prover,
                          uint8_t mac[crypto_auth_hmacsha256_BYTES])
{
    uint8_t message[1 + sizeof handshake->nonces] = {(uint8_t)prover};
    memcpy(message + 1, handshake->nonces, sizeof handshake->nonces);
    crypto_auth_hmacsha256(mac, message, sizeof message, handshake->secret->key);
}

static void send_proof(struct channel *channel)
{
    uint8_t mac[crypto_auth_hmacsha256_BYTES];
    compute_proof(&channel->handshake, channel->handshake.side, mac);
    Pb__Proof proof = PB__PROOF__INIT;
    proof.mac = (ProtobufCBinaryData){sizeof mac, mac};
    channel_send(channel, &proof.base);
}

void handshake_start(struct channel *channel, enum side side, const struct secret *secret)
{
    channel->handshake = (struct handshake){HANDSHAKE_HELLO, side, secret, {{0}}};
    if (side == SIDE_CLIENT)
        send_hello(channel);
}

/* Both ends learn the same reason. */
static void reject(struct channel *channel, const char *reason)
{
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = (char *)reason;
    refusal.permanent = true;
    channel_send(channel, &refusal.base);
    channel_lose(channel, LOSS_REJECTED, reason);
}

static void finish(struct channel *channel)
{
    channel->handshake.stage = HANDSHAKE_DONE;
    if (channel->handler->opened)
        channel->handler->opened(channel->owner);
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
        reject(channel, reason.text);
        return;
    }
    if (hello->nonce.len != (handshake->secret ? SECRET_BYTES : 0)) {
        bool server_has_it = server == (handshake->secret != NULL);
        error_format(&reason, "only %s has a secret; give both the same --secret-file",
                     server_has_it ? "psd, not its client," : "the client, not psd,");
        reject(channel, reason.text);
        return;
    }
    if (server)
        send_hello(channel);
    if (!handshake->secret) {
        finish(channel);
        return;
    }
    memcpy(handshake->nonces[!handshake->side], hello->nonce.data, SECRET_BYTES);
    handshake->stage = HANDSHAKE_PROOF;
    if (!server)
        send_proof(channel);
}

static void receive_proof(struct channel *channel, const Pb__Proof *proof)
{
    uint8_t mac[crypto_auth_hmacsha256_BYTES];
    compute_proof(&channel->handshake, !channel->handshake.side, mac);
    if (proof->mac.len != sizeof mac || sodium_memcmp(proof->mac.data, mac, sizeof mac) != 0) {
        reject(channel, "psd and its client hold different secrets; give both the same "
                        "--secret-file");
        return;
    }
    if (channel->handshake.side == SIDE_SERVER)
        send_proof(channel);
    finish(channel);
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
