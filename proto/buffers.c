#include "proto/buffers.h"

#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"
#include "proto/bounds.h"

#define IDLE_QUEUE_BYTES (64 * KIB)

bool byte_queue_reserve(struct byte_queue *queue, size_t size)
{
    if (queue->capacity - queue->end >= size)
        return true;
    if (queue->start > 0) {
        memmove(queue->bytes, queue->bytes + queue->start, byte_queue_size(queue));
        queue->end -= queue->start;
        queue->start = 0;
    }
    if (queue->capacity - queue->end >= size)
        return true;
    size_t capacity = max_u64(queue->end + size, 2 * queue->capacity);
    uint8_t *bytes = realloc(queue->bytes, capacity);
    if (!bytes)
        return false;
    queue->bytes = bytes;
    queue->capacity = capacity;
    return true;
}

bool byte_queue_append(struct byte_queue *queue, const void *bytes, size_t size)
{
    if (!byte_queue_reserve(queue, size))
        return false;
    memcpy(queue->bytes + queue->end, bytes, size);
    queue->end += size;
    return true;
}

void byte_queue_skip(struct byte_queue *queue, size_t size)
{
    queue->start += size;
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
}

void byte_queue_consume(struct byte_queue *queue, size_t size)
{
    byte_queue_skip(queue, size);
    if (queue->end == 0 && queue->capacity > IDLE_QUEUE_BYTES)
        free(byte_queue_take(queue).bytes);
}

struct byte_queue byte_queue_take(struct byte_queue *queue)
{
    struct byte_queue taken = *queue;
    *queue = (struct byte_queue){0};
    return taken;
}

size_t spans_size(struct spans spans)
{
    size_t size = 0;
    for (unsigned i = 0; i < spans.count; i++)
        size += spans.parts[i].iov_len;
    return size;
}

void spans_advance(struct spans *spans, size_t size)
{
    while (size > 0) {
        size_t step = min_u64(size, spans->parts->iov_len);
        spans->parts->iov_base = (uint8_t *)spans->parts->iov_base + step;
        spans->parts->iov_len -= step;
        size -= step;
        if (spans->parts->iov_len == 0) {
            spans->parts++;
            spans->count--;
        }
    }
}
