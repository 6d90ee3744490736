#include "proto/message.h"

#include <stdlib.h>

#include "proto/base/util.h"

static const struct message_kind kinds[] = {
#define X(number, NAME, name, payload) {MESSAGE_##NAME, &pb__##name##__descriptor, (payload)},
    MESSAGE_LIST(X)
#undef X
};

const struct message_kind *message_kind_of_type(unsigned type)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (kinds[i].type == type)
            return &kinds[i];
    }
    return NULL;
}

const struct message_kind *message_kind_of(const ProtobufCMessage *message)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (kinds[i].descriptor == message->descriptor)
            return &kinds[i];
    }
    return NULL;
}

void *message_clone(const ProtobufCMessage *message)
{
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (!bytes)
        return NULL;
    size_t size = protobuf_c_message_pack(message, bytes);
    ProtobufCMessage *clone = protobuf_c_message_unpack(message->descriptor, NULL, size, bytes);
    free(bytes);
    return clone;
}

void message_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}
