#include "tests/fuzz/set_forgery.h"

#include "psd/job/parts.h"
#include "tests/sim/sets/sets.h"

enum message_type set_forgery_choose(uint8_t byte)
{
    return MESSAGE_COPY + byte % (MESSAGE_BLOCK + 1 - MESSAGE_COPY);
}

bool set_forgery_knows(enum message_type type)
{
    return cluster.charter &&
           (type == MESSAGE_BEAT || type == MESSAGE_FOUND || type == MESSAGE_ROUTE ||
            type == MESSAGE_FEED || type == MESSAGE_COPY_QUEUE || type == MESSAGE_DEPOSIT);
}

static void *allocate(void *context UNUSED, size_t size)
{
    return sim_alloc(size);
}

static void leave_to_the_end(void *context UNUSED, void *memory UNUSED)
{
}

static uint64_t some_member(struct input *input)
{
    return cluster.charter->members[input_take(input) % cluster.charter->n_members]->id;
}

/* The set's own, as that of the next epoch, with up to three changes. */
static Pb__Charter *forge_charter(struct input *input)
{
    ProtobufCAllocator arena = {allocate, leave_to_the_end, NULL};
    uint8_t *packed = sim_alloc(pb__charter__get_packed_size(cluster.charter));
    Pb__Charter *charter =
        pb__charter__unpack(&arena, pb__charter__pack(cluster.charter, packed), packed);
    charter->epoch++;
    for (unsigned changes = input_take(input) % 4; changes > 0; changes--) {
        uint8_t byte = input_take(input);
        Pb__Placement *job = charter->n_jobs > 0 ? charter->jobs[0] : NULL;
        if (byte >= 96 || !job || job->n_parts == 0) {
            forgery_change(input, &charter->base);
            continue;
        }
        Pb__Holders *holders = job->parts[byte / 2 % job->n_parts];
        *(byte % 2 ? &holders->owner : &holders->copy) = some_member(input);
    }
    return charter;
}

static size_t pack(const ProtobufCMessage *message, uint8_t *to)
{
    return protobuf_c_message_get_packed_size(message) <= MAX_PAYLOAD_BYTES
               ? protobuf_c_message_pack(message, to)
               : 0;
}

static size_t fit_beat(struct input *input, Pb__Beat *beat, uint8_t *to)
{
    Pb__Word *word = (Pb__Word *)forgery_make(input, &pb__word__descriptor);
    uint8_t has = input_take(input);
    beat->set = cluster.charter->set;
    beat->from = some_member(input);
    beat->to = 0;
    word->epoch = cluster.charter->epoch;
    word->charter = has & 1 ? forge_charter(input) : NULL;
    word->proposal = has & 2 ? forge_charter(input) : NULL;
    for (size_t i = 0; i < word->n_jobs && has & 4; i++)
        word->jobs[i]->job = (char *)focus->name;
    return pack(&word->base, to);
}

static size_t fit_feed(struct input *input, Pb__Feed *feed, uint8_t *to)
{
    const Pb__Placement *placement = charter_job(cluster.charter, focus->name);
    feed->job = (char *)focus->name;
    feed->set = cluster.charter->set;
    feed->epoch = cluster.charter->epoch;
    feed->from = some_member(input);
    if (placement)
        feed->placement = placement->next_id ? placement->next_id : placement->id;
    return forgery_pack_job(input, to, false);
}

size_t set_forgery_fit(struct input *input, enum message_type type, ProtobufCMessage *header,
                       uint8_t *to)
{
    switch (type) {
    case MESSAGE_BEAT:
        return fit_beat(input, (Pb__Beat *)header, to);
    case MESSAGE_FEED:
        return fit_feed(input, (Pb__Feed *)header, to);
    case MESSAGE_COPY_QUEUE:
        return pack(forgery_make(input, &pb__queue__descriptor), to);
    case MESSAGE_DEPOSIT:
        ((Pb__Deposit *)header)->job = (char *)focus->name;
        return 0;
    case MESSAGE_FOUND:
        ((Pb__Found *)header)->charter = forge_charter(input);
        return 0;
    default:
        ((Pb__Route *)header)->charter = forge_charter(input);
        return 0;
    }
}
