#include "psd/lane/readers.h"

#include "proto/bitset.h"
#include "psd/lane/transport.h"

struct reader {
    struct readers *readers;
    LIST_ENTRY(reader) link;
    struct port port;
    struct bitset ready;
    struct grant {
        bool open;
        uint64_t version; /* that it awaits, or has been given */
    } grants[];
};

static void offer(struct reader *reader, uint32_t index)
{
    const struct readers *readers = reader->readers;
    struct grant *grant = &reader->grants[index];
    if (!grant->open || readers->versions[index] < grant->version)
        return;
    *grant = (struct grant){false, readers->versions[index]};
    reader->port.transport->offer(&reader->port, &readers->holdings->at[index], false,
                                  *readers->reach);
    bitset_add(&reader->ready, index);
    channel_wake(reader->port.channel);
}

void readers_offer(struct readers *readers, uint32_t index)
{
    for (struct reader *at = LIST_FIRST(&readers->all); at; at = LIST_NEXT(at, link))
        offer(at, index);
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct reader *reader = owner;
    const Pb__Work *work = frame->header;
    if (frame->type == MESSAGE_HEARTBEAT)
        return 0;
    if (frame->type != MESSAGE_WORK || work->n_pushes > 0 || work->step == 0)
        return frame_unexpected(frame, error);
    for (size_t i = 0; i < work->n_pulls; i++) {
        if (work->pulls[i] >= reader->readers->holdings->count)
            return error_set(error, "it pulled a chunk that does not exist");
        reader->grants[work->pulls[i]] = (struct grant){true, work->step};
        offer(reader, work->pulls[i]);
    }
    return 0;
}

static void send_values(void *owner)
{
    struct reader *reader = owner;
    uint32_t chunks[MAX_FRAME_CHUNKS];
    uint64_t versions[MAX_FRAME_CHUNKS];
    Pb__Values values = PB__VALUES__INIT;
    values.chunks = chunks;
    values.versions = versions;
    values.horizon = reader->readers->reach->step;
    values.position = reader->readers->reach->position;
    while (reader->ready.count > 0 && values.n_chunks < MAX_FRAME_CHUNKS) {
        uint32_t index = chunks[values.n_chunks++] = bitset_pop(&reader->ready);
        versions[values.n_versions++] = reader->grants[index].version;
    }
    if (values.n_chunks > 0)
        channel_send(reader->port.channel, &values.base);
}

static void lose(void *owner, enum loss loss UNUSED, const char *reason UNUSED)
{
    struct reader *reader = owner;
    LIST_REMOVE(reader, link);
    bitset_free(&reader->ready);
    free(reader);
}

bool readers_add(struct readers *readers, struct channel *channel)
{
    static const struct channel_handler handler = {
        .receive = receive, .drained = send_values, .lost = lose};
    uint32_t count = readers->holdings->count;
    struct reader *reader = calloc(1, sizeof *reader + count * sizeof *reader->grants);
    if (!reader || !port_open_for_values(&reader->port, channel, readers->holdings) ||
        !bitset_init(&reader->ready, count)) {
        free(reader);
        channel_close(channel);
        return false;
    }
    reader->readers = readers;
    LIST_INSERT_HEAD(&readers->all, reader, link);
    channel_adopt(channel, &handler, reader);
    Pb__Linked linked = PB__LINKED__INIT;
    linked.mapped = true;
    channel_send(channel, &linked.base);
    return true;
}

void readers_close(struct readers *readers)
{
    for (struct reader *at = LIST_FIRST(&readers->all), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        channel_lose(at->port.channel, LOSS_BROKEN, "");
    }
}

void readers_tick(struct readers *readers, uint64_t awake_ms, uint64_t limit_ms)
{
    for (struct reader *at = LIST_FIRST(&readers->all), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        if (channel_count_silence(at->port.channel, awake_ms, false) >= limit_ms)
            channel_lose(at->port.channel, LOSS_BROKEN, "");
        else if (channel_is_drained(at->port.channel))
            channel_send(at->port.channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
    }
}
