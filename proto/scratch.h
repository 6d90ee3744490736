/* A bounded bump allocator for unpacking protobuf messages. Once it has grown to the size that its
 * messages need, it allocates nothing more. */
#pragma once

#include <protobuf-c/protobuf-c.h>

/* Starts as zeros. */
struct scratch {
    struct scratch_block *blocks; /* newest and largest first */
    size_t left_bytes;            /* of the limit */
};

/* Returns NULL if the bytes are malformed, or need more than `limit_bytes`. The message lives until
 * the next call. */
void *scratch_unpack(struct scratch *scratch, const ProtobufCMessageDescriptor *descriptor,
                     const void *bytes, size_t size, size_t limit_bytes);

void scratch_free(struct scratch *scratch);
