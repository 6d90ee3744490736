#include "psd/lane/trace_ring.h"

#include <pthread.h>
#include <stdlib.h>

#define SPANS_PER_LANE ((size_t)16384)

struct trace_ring {
    pthread_mutex_t lock;
    uint64_t added, room;
    struct span spans[];
};

struct trace_ring *trace_ring_create(uint32_t lane_count)
{
    size_t room = lane_count * SPANS_PER_LANE;
    struct trace_ring *ring = malloc(sizeof *ring + room * sizeof *ring->spans);
    if (ring)
        *ring = (struct trace_ring){PTHREAD_MUTEX_INITIALIZER, .room = room};
    return ring;
}

void trace_ring_add(struct trace_ring *ring, struct span span)
{
    pthread_mutex_lock(&ring->lock);
    ring->spans[ring->added++ % ring->room] = span;
    pthread_mutex_unlock(&ring->lock);
}

struct span *trace_ring_read(struct trace_ring *ring, uint64_t *cursor, size_t *count)
{
    pthread_mutex_lock(&ring->lock);
    size_t kept = min_u64(ring->added - *cursor, ring->room);
    struct span *spans = kept ? malloc(kept * sizeof *spans) : NULL;
    for (*count = 0; spans && *count < kept; ++*count)
        spans[*count] = ring->spans[(ring->added - kept + *count) % ring->room];
    *cursor = ring->added;
    pthread_mutex_unlock(&ring->lock);
    return spans;
}
