/* Where a channel's bytes wait: in a queue that grows, or in ranges of somebody else's memory. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

/* Starts as zeros. */
struct byte_queue {
    uint8_t *bytes;
    size_t start, end, capacity;
};

static inline size_t byte_queue_size(const struct byte_queue *queue)
{
    return queue->end - queue->start;
}

/* Makes room for `size` more bytes at the end. */
bool byte_queue_reserve(struct byte_queue *queue, size_t size);

bool byte_queue_append(struct byte_queue *queue, const void *bytes, size_t size);

/* The queue keeps its memory. */
void byte_queue_skip(struct byte_queue *queue, size_t size);

/* A large queue that becomes empty gives its memory back. */
void byte_queue_consume(struct byte_queue *queue, size_t size);

/* Leaves `queue` as zeros. */
struct byte_queue byte_queue_take(struct byte_queue *queue);

/* What is left of a list of ranges. */
struct spans {
    struct iovec *parts;
    unsigned count;
};

size_t spans_size(struct spans spans);
void spans_advance(struct spans *spans, size_t size);
