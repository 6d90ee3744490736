/* Any bytes into a channel: at either end, before or after the handshake, with or without a secret.
 * Or as the plain text of a peer under TLS, of which one byte may be changed on the way.
 * Besides not crashing, it must deliver the same frames however the bytes are split. */
#include <stdlib.h>
#include <string.h>

#include "proto/channel.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

struct listener {
    struct channel channel;
    uint64_t digest; /* of all that it was told */
    bool put_off;
};

static void note(struct listener *listener, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        listener->digest = listener->digest * 1000003 + bytes[i] + 1;
}

static void *route(void *owner UNUSED, const struct frame *frame, struct error *error)
{
    static uint8_t block[256];
    if (frame->payload_size <= sizeof block)
        return block + sizeof block - frame->payload_size;
    error_format(error, "too large");
    return NULL;
}

/* Each frame is put off once. */
static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct listener *listener = owner;
    if ((listener->put_off = !listener->put_off))
        return FRAME_LATER;
    uint8_t *header = malloc(protobuf_c_message_get_packed_size(frame->header) + 1);
    if (header)
        note(listener, header, protobuf_c_message_pack(frame->header, header));
    free(header);
    note(listener, frame->payload, frame->payload_size);
    return frame->type == MESSAGE_STOP ? frame_unexpected(frame, error) : 0;
}

static void lost(void *owner, enum loss loss, const char *reason)
{
    note(owner, &(uint8_t){(uint8_t)loss}, 1);
    if (strlen(reason) > MAX_HEADER_BYTES)
        abort();
}

static void ignore_change(struct channel *channel UNUSED)
{
}

static void pour(struct channel *channel, const uint8_t *bytes, size_t size, size_t piece)
{
    while (size > 0 && !channel->closed) {
        struct spans room = channel_input(channel);
        if (room.count == 0)
            abort(); /* an open channel that will not read */
        struct iovec input = *room.parts;
        size_t count = min_u64(min_u64(input.iov_len, piece), size);
        memcpy(input.iov_base, bytes, count);
        channel_received(channel, count);
        bytes += count;
        size -= count;
        while (channel_dispatch(channel) || channel->paused)
            channel_resume(channel);
    }
}

static bool carry(struct channel *from, struct channel *to)
{
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    if (channel_output(from, parts) == 0)
        return false;
    pour(to, parts[0].iov_base, parts[0].iov_len, SIZE_MAX);
    channel_sent(from, parts[0].iov_len);
    return true;
}

/* The first byte says which byte of the records is changed, counted from their end. */
static void pour_sealed(struct channel *channel, const uint8_t *bytes, size_t size, size_t piece)
{
    struct listener peer = {.channel.changed = ignore_change};
    channel_start(&peer.channel, !channel->handshake.side, channel->handshake.secret,
                  channel->handler, &peer);
    while (carry(&peer.channel, channel) || carry(channel, &peer.channel))
        continue;
    if (channel->handshake.awaited != HANDSHAKE_DONE)
        abort();
    struct tls *tls = peer.channel.tls;
    for (size_t at = 1; at < size;) {
        struct iovec rest = {(void *)(bytes + at), min_u64(size - at, 100)};
        at += tls_seal(tls, (struct spans){&rest, 1});
    }
    if (size > 0 && *bytes > 0 && *bytes <= tls->sealed.end)
        tls->sealed.bytes[tls->sealed.end - *bytes] ^= 1;
    pour(channel, tls->sealed.bytes, tls->sealed.end, piece);
    channel_free(&peer.channel);
}

static uint64_t feed(uint8_t setting, const uint8_t *bytes, size_t size, size_t piece)
{
    static struct secret secret = {.key = {1}};
    static const struct channel_handler handlers[] = {
        {.receive = receive, .lost = lost}, {.route = route, .receive = receive, .lost = lost}};
    struct listener listener = {.channel.changed = ignore_change};
    struct channel *channel = &listener.channel;
    if ((setting & 10) == 2)
        channel_adopt(channel, &handlers[setting & 1], &listener);
    else
        channel_start(channel, setting & 4 ? SIDE_CLIENT : SIDE_SERVER,
                      setting & 8 ? &secret : NULL, &handlers[setting & 1], &listener);
    ((setting & 10) == 10 ? pour_sealed : pour)(channel, bytes, size, piece);
    channel_free(channel);
    return listener.digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (size > 0 && feed(*bytes, bytes + 1, size - 1, SIZE_MAX) !=
                        feed(*bytes, bytes + 1, size - 1, 1 + (*bytes >> 4)))
        abort();
    return 0;
}
