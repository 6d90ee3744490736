#include "proto/message.h"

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
