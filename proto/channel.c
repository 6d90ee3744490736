#include "proto/channel.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "prefixes and tensors are sent as they lie");

/* A read between frames takes this much, so little of a payload is copied twice. */
#define READ_AHEAD_BYTES (2 * KIB)
#define MAX_UNPACKED_BYTES (16 * MAX_HEADER_BYTES)

struct prefix {
    char magic[3];
    uint8_t type;
    uint32_t header_size, payload_size;
};
_Static_assert(sizeof(struct prefix) == FRAME_PREFIX_BYTES, "the prefix has no padding");

void channel_break(struct channel *channel, const char *reason)
{
    channel->broken = reason;
    channel->changed(channel);
}

void channel_adopt(struct channel *channel, const struct channel_handler *handler, void *owner)
{
    channel->handler = handler;
    channel->owner = owner;
    handshake_end(&channel->handshake);
    channel->changed(channel);
}

static void send_for_handshake(struct handshake *handshake, const ProtobufCMessage *header)
{
    channel_send(CONTAINER_OF(handshake, struct channel, handshake), header);
}

static bool begin_tls(struct handshake *handshake, const uint8_t key[KEY_BYTES])
{
    struct channel *channel = CONTAINER_OF(handshake, struct channel, handshake);
    struct tls *tls = channel->next_tls = tls_create(handshake->side == SIDE_SERVER, key);
    if (!tls)
        return false;
    tls->sealed = byte_queue_take(&channel->out);
    tls_shake_hands(tls);
    channel->out = byte_queue_take(&tls->sealed);
    return !tls->failure;
}

static void turn_to_tls(struct handshake *handshake)
{
    struct channel *channel = CONTAINER_OF(handshake, struct channel, handshake);
    channel->tls = channel->next_tls;
    channel->next_tls = NULL;
    channel->tls->sealed = byte_queue_take(&channel->out);
    channel->tls->arrived = byte_queue_take(&channel->in);
}

void channel_hand_on(struct channel *channel, const struct channel_handler *handler, void *owner)
{
    channel->handler = handler;
    channel->owner = owner;
}

void channel_start(struct channel *channel, enum side side, struct secret *secret,
                   const struct channel_handler *handler, void *owner)
{
    static const struct handshake_hooks hooks = {send_for_handshake, begin_tls, turn_to_tls};
    channel_adopt(channel, handler, owner);
    if (!handshake_start(&channel->handshake, &hooks, side, secret))
        channel_break(channel, CRYPTO_FAILURE);
}

void channel_move(struct channel *to, struct channel *from)
{
    memcpy(to->peer, from->peer, sizeof to->peer);
    to->shared = from->shared;
    to->shared_size = from->shared_size;
    to->in = byte_queue_take(&from->in);
    to->out = byte_queue_take(&from->out);
    to->tls = from->tls;
    if (from->tls)
        from->broken = "it has moved"; /* so that it sends nothing in the clear */
    from->shared = NULL;
    from->tls = NULL;
}

static void set_ciphering(struct channel *channel, bool begins)
{
    if (channel->ciphering)
        channel->ciphering(channel, begins);
}

/* ---- Output */

/* Queues prefix and header, with room for `copied` bytes more. */
static bool queue_header(struct channel *channel, const ProtobufCMessage *header,
                         size_t payload_size, size_t copied)
{
    if (channel->closed || channel->broken)
        return false;
    channel_claim(channel);
    size_t header_size = protobuf_c_message_get_packed_size(header);
    size_t size = FRAME_PREFIX_BYTES + header_size + copied;
    struct byte_queue *out = &channel->out;
    if (byte_queue_size(out) + size > MAX_BACKLOG_BYTES) {
        channel_break(channel, "it has stopped reading");
        return false;
    }
    if (!byte_queue_reserve(out, size)) {
        channel_break(channel, "out of memory");
        return false;
    }
    struct prefix prefix = {{'p', 's', 'd'},
                            (uint8_t)message_kind_of(header)->type,
                            (uint32_t)header_size,
                            (uint32_t)payload_size};
    memcpy(out->bytes + out->end, &prefix, sizeof prefix);
    out->end += sizeof prefix;
    out->end += protobuf_c_message_pack(header, out->bytes + out->end);
    return true;
}

void channel_send(struct channel *channel, const ProtobufCMessage *header)
{
    channel_send_copy(channel, header, NULL, 0);
}

void channel_send_copy(struct channel *channel, const ProtobufCMessage *header, const void *payload,
                       size_t size)
{
    if (!queue_header(channel, header, size, size))
        return;
    if (size > 0)
        memcpy(channel->out.bytes + channel->out.end, payload, size);
    channel->out.end += size;
    channel->changed(channel);
}

void channel_send_packed(struct channel *channel, const ProtobufCMessage *header,
                         const ProtobufCMessage *payload)
{
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(payload) + 1);
    if (bytes)
        channel_send_copy(channel, header, bytes, protobuf_c_message_pack(payload, bytes));
    else
        channel_break(channel, "out of memory");
    free(bytes);
}

void channel_send_gather(struct channel *channel, const ProtobufCMessage *header,
                         struct gather *gather)
{
    if (!queue_header(channel, header, gather->size, 0))
        return;
    channel->lent.parts = gather->parts;
    channel->lent.count = gather->count;
    channel->lent_after = byte_queue_size(&channel->out);
}

void gather_add(struct gather *gather, const void *bytes, size_t size)
{
    struct iovec *last = gather->count ? &gather->parts[gather->count - 1] : NULL;
    if (last && (const uint8_t *)last->iov_base + last->iov_len == bytes)
        last->iov_len += size;
    else
        gather->parts[gather->count++] = (struct iovec){(void *)bytes, size};
    gather->size += size;
}

/* Forgets the output, whose last frame can no longer be finished. */
static void drop_output(struct channel *channel)
{
    channel->lent.count = 0;
    byte_queue_consume(&channel->out, byte_queue_size(&channel->out));
}

void channel_spill(struct channel *channel)
{
    channel_claim(channel);
    size_t size = spans_size(channel->lent);
    if (size == 0 || (uintptr_t)channel->lent.parts->iov_base - (uintptr_t)channel->spill <
                         channel->spill_capacity)
        return;
    if (size > channel->spill_capacity) {
        free(channel->spill);
        channel->spill = malloc(size);
        channel->spill_capacity = channel->spill ? size : 0;
    }
    if (!channel->spill) {
        drop_output(channel);
        channel_break(channel, "out of memory");
        return;
    }
    uint8_t *to = channel->spill;
    for (unsigned i = 0; i < channel->lent.count; i++)
        to = mempcpy(to, channel->lent.parts[i].iov_base, channel->lent.parts[i].iov_len);
    channel->lent.parts[0] = (struct iovec){channel->spill, size};
    channel->lent.count = 1;
}

static unsigned plain_output(struct channel *channel, struct iovec parts[CHANNEL_MAX_OUTPUTS])
{
    const struct byte_queue *out = &channel->out;
    if (channel_is_drained(channel) && !channel->muffled && !channel->closed && !channel->broken &&
        channel->handshake.awaited == HANDSHAKE_DONE && channel->handler->drained)
        channel->handler->drained(channel->owner);
    size_t before = channel->lent.count ? channel->lent_after : byte_queue_size(out);
    unsigned count = 0;
    if (before > 0)
        parts[count++] = (struct iovec){out->bytes + out->start, before};
    for (unsigned i = 0; i < channel->lent.count; i++)
        parts[count++] = channel->lent.parts[i];
    return count;
}

static void plain_sent(struct channel *channel, size_t size)
{
    /* The output may have been dropped while these bytes were leaving. */
    size_t own =
        min_u64(size, channel->lent.count ? channel->lent_after : byte_queue_size(&channel->out));
    byte_queue_consume(&channel->out, own);
    if (channel->lent.count == 0)
        return;
    channel->lent_after -= own;
    spans_advance(&channel->lent, size - own);
}

static void seal_output(struct channel *channel, struct iovec parts[CHANNEL_MAX_OUTPUTS])
{
    unsigned count = plain_output(channel, parts);
    if (count == 0 || channel->tls->failure)
        return;
    set_ciphering(channel, true);
    size_t size = tls_seal(channel->tls, (struct spans){parts, count});
    set_ciphering(channel, false);
    plain_sent(channel, size);
    if (channel->tls->failure && !channel->closed)
        channel_break(channel, channel->tls->failure);
}

/* A batch is sealed only when the last has gone. It is of frames that were already chosen, so an
 * urgent chunk waits no longer than it would in the clear. */
unsigned channel_output(struct channel *channel, struct iovec parts[CHANNEL_MAX_OUTPUTS])
{
    if (!channel->tls)
        return plain_output(channel, parts);
    const struct byte_queue *sealed = &channel->tls->sealed;
    if (byte_queue_size(sealed) == 0 && channel->handshake.awaited == HANDSHAKE_DONE)
        seal_output(channel, parts);
    if (byte_queue_size(sealed) == 0)
        return 0;
    parts[0] = (struct iovec){sealed->bytes + sealed->start, byte_queue_size(sealed)};
    return 1;
}

void channel_sent(struct channel *channel, size_t size)
{
    if (channel->tls)
        byte_queue_skip(&channel->tls->sealed, size);
    else
        plain_sent(channel, size);
}

/* ---- Closing */

void channel_close(struct channel *channel)
{
    channel_claim(channel);
    if (channel->lent.count > 0)
        drop_output(channel);
    channel->closed = true;
    channel->changed(channel);
}

void channel_refuse(struct channel *channel, bool permanent, const char *format, ...)
{
    struct error reason;
    va_list arguments;
    va_start(arguments, format);
    error_format_list(&reason, format, arguments);
    va_end(arguments);
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = reason.text;
    refusal.permanent = permanent;
    channel_send(channel, &refusal.base);
    channel_close(channel);
}

void channel_lose(struct channel *channel, enum loss loss, const char *reason)
{
    if (channel->closed)
        return;
    channel_close(channel);
    if (loss == LOSS_SECRET && channel->handshake.secret)
        channel->handshake.secret->doubted = true;
    if (channel->handler)
        channel->handler->lost(channel->owner, loss, reason);
}

void channel_free(struct channel *channel)
{
    free(channel->in.bytes);
    free(channel->out.bytes);
    free(channel->own_payload);
    free(channel->spill);
    tls_free(channel->tls);
    tls_free(channel->next_tls);
    scratch_free(&channel->scratch);
}

/* ---- Input */

static bool in_payload(const struct channel *channel)
{
    return channel->unfilled.count > 0;
}

static struct spans room_in(struct channel *channel, struct byte_queue *queue, size_t size)
{
    if (!byte_queue_reserve(queue, size)) {
        channel_break(channel, "out of memory");
        return (struct spans){0};
    }
    channel->room = (struct iovec){queue->bytes + queue->end, size};
    return (struct spans){&channel->room, 1};
}

struct spans channel_input(struct channel *channel)
{
    if (channel->closed || channel->paused || !channel->handler)
        return (struct spans){0};
    if (!channel->tls)
        return in_payload(channel) ? channel->unfilled
                                   : room_in(channel, &channel->in, READ_AHEAD_BYTES);
    /* Nothing that waits is read over, so the queue never grows past a batch. */
    struct byte_queue *arrived = &channel->tls->arrived;
    size_t size = channel->handshake.awaited == HANDSHAKE_DONE ? TLS_BATCH_BYTES : READ_AHEAD_BYTES;
    return byte_queue_size(arrived) > 0 ? (struct spans){0} : room_in(channel, arrived, size);
}

void *channel_scatter(struct channel *channel, struct gather *gather)
{
    channel->unfilled = (struct spans){gather->parts, gather->count};
    return gather->parts[0].iov_base;
}

void channel_received(struct channel *channel, size_t size)
{
    if (channel->closed) /* meanwhile, and the gather is no longer lent */
        return;
    if (channel->tls) {
        channel->tls->arrived.end += size;
        return;
    }
    channel->heard = true;
    if (in_payload(channel))
        spans_advance(&channel->unfilled, size);
    else
        channel->in.end += size;
}

/* A failure counts, since it is reported after the frames that came before it. */
static bool has_sealed_input(const struct channel *channel)
{
    return channel->tls && (tls_has_input(channel->tls) || channel->tls->failure);
}

/* Decrypts what the frame needs next, and says whether there was any. Only that counts as heard:
 * a record whose length was changed would swallow heartbeats for minutes. */
static bool open_input(struct channel *channel)
{
    if (!has_sealed_input(channel))
        return false;
    bool between = !in_payload(channel);
    struct spans ahead =
        between ? room_in(channel, &channel->in, READ_AHEAD_BYTES) : (struct spans){0};
    set_ciphering(channel, true);
    size_t size = tls_open(channel->tls, between ? &ahead : &channel->unfilled);
    set_ciphering(channel, false);
    channel->in.end += between ? size : 0;
    channel->heard |= size > 0;
    return size > 0 && !channel->closed;
}

void channel_resume(struct channel *channel)
{
    if (channel->paused) {
        channel->paused = false;
        channel->changed(channel);
    }
}

int frame_unexpected(const struct frame *frame, struct error *error)
{
    const ProtobufCMessage *header = frame->header;
    return error_set(error, "it sent an unexpected %s frame", header->descriptor->short_name);
}

static int check_magic(const uint8_t *bytes, size_t size, struct error *error)
{
    if (memcmp(bytes, "psd", min_u64(size, 3)) == 0)
        return 0;
    static const char *const http[] = {"GET ", "POST", "HEAD", "PUT ", "OPTI", "HTTP", "PRI "};
    for (size_t i = 0; i < COUNT_OF(http); i++) {
        if (size >= 4 && memcmp(bytes, http[i], 4) == 0)
            return error_set(error, "it speaks HTTP, not psd's protocol");
    }
    return error_set(error, "it does not speak psd's protocol");
}

static int check_prefix(const struct channel *channel, const struct prefix *prefix,
                        const struct message_kind *kind, struct error *error)
{
    bool trusted = channel->handshake.awaited == HANDSHAKE_DONE;
    if (!kind || (!trusted && kind->type > MESSAGE_REFUSAL))
        return error_set(error, "it sent a frame of type %u, which has no place here",
                         prefix->type);
    size_t limit = trusted ? MAX_HEADER_BYTES : MAX_HANDSHAKE_BYTES;
    if (prefix->header_size > limit)
        return error_set(error, "it sent a header of %u bytes, and the limit is %zu",
                         prefix->header_size, limit);
    if (prefix->payload_size > kind->max_payload_bytes)
        return error_set(error, "it sent a %s frame with %u bytes, and the limit is %zu",
                         kind->descriptor->short_name, prefix->payload_size,
                         kind->max_payload_bytes);
    return 0;
}

static int route_payload(struct channel *channel, struct error *error)
{
    struct frame *frame = &channel->frame;
    if (channel->handler->route) {
        frame->payload = channel->handler->route(channel->owner, frame, error);
        if (!frame->payload)
            return -1;
    } else {
        frame->payload = channel->own_payload = malloc(frame->payload_size);
        if (!frame->payload)
            return error_set(error, "out of memory for its frame");
    }
    if (!in_payload(channel)) {
        channel->whole_payload = (struct iovec){frame->payload, frame->payload_size};
        channel->unfilled = (struct spans){&channel->whole_payload, 1};
    }
    while (in_payload(channel) && byte_queue_size(&channel->in) > 0) {
        size_t size = min_u64(byte_queue_size(&channel->in), channel->unfilled.parts->iov_len);
        memcpy(channel->unfilled.parts->iov_base, channel->in.bytes + channel->in.start, size);
        spans_advance(&channel->unfilled, size);
        byte_queue_consume(&channel->in, size);
    }
    return 0;
}

/* Begins channel->frame if its header is there. */
static int begin_frame(struct channel *channel, struct error *error)
{
    size_t size = byte_queue_size(&channel->in);
    if (size == 0)
        return 0;
    const uint8_t *bytes = channel->in.bytes + channel->in.start;
    if (check_magic(bytes, size, error) < 0)
        return -1;
    if (size < FRAME_PREFIX_BYTES)
        return 0;
    struct prefix prefix;
    memcpy(&prefix, bytes, sizeof prefix);
    const struct message_kind *kind = message_kind_of_type(prefix.type);
    if (check_prefix(channel, &prefix, kind, error) < 0)
        return -1;
    if (size < sizeof prefix + prefix.header_size)
        return 0;
    const void *header = scratch_unpack(&channel->scratch, kind->descriptor, bytes + sizeof prefix,
                                        prefix.header_size, MAX_UNPACKED_BYTES);
    if (!header)
        return error_set(error, "it sent a malformed %s header", kind->descriptor->short_name);
    byte_queue_consume(&channel->in, sizeof prefix + prefix.header_size);
    channel->frame = (struct frame){kind->type, header, NULL, prefix.payload_size};
    return prefix.payload_size > 0 ? route_payload(channel, error) : 0;
}

/* Says whether the handshake is done, and the channel still open. */
static bool shake_hands(struct channel *channel)
{
    bool in_tls = channel->handshake.awaited == HANDSHAKE_TLS;
    if (in_tls && tls_shake_hands(channel->tls))
        handshake_end(&channel->handshake);
    else if (in_tls && channel->tls->failure)
        channel_lose(channel, LOSS_BROKEN, channel->tls->failure);
    bool done = channel->handshake.awaited == HANDSHAKE_DONE;
    if (done && channel->divert && channel->handshake.side == SIDE_CLIENT)
        channel->divert(channel, NULL);
    else if (done && channel->handler->opened)
        channel->handler->opened(channel->owner);
    return !channel->closed && channel->handshake.awaited == HANDSHAKE_DONE;
}

static int deliver_first(struct channel *channel, struct error *error)
{
    bool client = channel->handshake.side == SIDE_CLIENT;
    bool diverts = channel->frame.type == MESSAGE_RDMA;
    if (diverts)
        channel->divert(channel, channel->frame.header);
    channel->divert = NULL;
    if (!diverts)
        return client ? frame_unexpected(&channel->frame, error)
                      : channel->handler->receive(channel->owner, &channel->frame, error);
    if (channel->closed)
        return 0;
    tls_free(channel->tls);
    channel->tls = NULL;
    if (client && channel->handler->opened)
        channel->handler->opened(channel->owner);
    return 0;
}

static int deliver(struct channel *channel, struct error *error)
{
    if (channel->frame.type == MESSAGE_REFUSAL) {
        const Pb__Refusal *refusal = channel->frame.header;
        if (channel->handshake.awaited == HANDSHAKE_PROOF && !*refusal->reason)
            return frame_unexpected(&channel->frame, error);
        enum loss loss = refusal->permanent ? LOSS_REJECTED : LOSS_REFUSED;
        channel_lose(channel, refusal->of_secret ? LOSS_SECRET : loss, refusal->reason);
        return 0;
    }
    if (channel->frame.type == MESSAGE_FILLER)
        return 0;
    if (channel->handshake.awaited == HANDSHAKE_DONE && channel->divert)
        return deliver_first(channel, error);
    if (channel->handshake.awaited == HANDSHAKE_DONE)
        return channel->handler->receive(channel->owner, &channel->frame, error);
    if ((channel->frame.type == MESSAGE_HELLO) != (channel->handshake.awaited == HANDSHAKE_HELLO))
        return frame_unexpected(&channel->frame, error);
    if (handshake_receive(&channel->handshake, channel->frame.header, channel->route, error) < 0)
        channel_lose(channel, channel->handshake.loss, error->text);
    else
        shake_hands(channel);
    return 0;
}

/* Returns 1 if channel->frame is whole, 0 if it needs more bytes, or -1. */
static int assemble_frame(struct channel *channel, struct error *error)
{
    do {
        if (!channel->frame.header && begin_frame(channel, error) < 0)
            return -1;
        if (channel->frame.header && !in_payload(channel))
            return 1;
    } while (open_input(channel));
    if (channel->tls && channel->tls->failure)
        channel_lose(channel, LOSS_BROKEN, channel->tls->failure);
    return 0;
}

bool channel_dispatch(struct channel *channel)
{
    if (channel->broken)
        channel_lose(channel, LOSS_BROKEN, channel->broken);
    if (channel->closed || channel->paused || !channel->handler)
        return false;
    if (channel->handshake.awaited == HANDSHAKE_TLS)
        return shake_hands(channel);
    struct error error;
    int result = assemble_frame(channel, &error);
    if (result == 0)
        return false;
    if (result > 0)
        result = deliver(channel, &error);
    if (result == FRAME_LATER) {
        channel->paused = true;
        return false;
    }
    channel->frame.header = NULL;
    free(channel->own_payload);
    channel->own_payload = NULL;
    /* Its Hello has shown that the peer speaks this protocol, and nothing guards a Proof's frame.
     */
    if (result < 0 && channel->handshake.awaited == HANDSHAKE_PROOF)
        channel_lose(channel, LOSS_BROKEN, DAMAGED_HANDSHAKE);
    else if (result < 0)
        channel_lose(channel, LOSS_NONSENSE, error.text);
    return !channel->closed && (byte_queue_size(&channel->in) > 0 || has_sealed_input(channel));
}
