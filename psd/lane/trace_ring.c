#include "psd/lane/trace_ring.h"

#include <pthread.h>
#include <stdlib.h>

#include "proto/base/util.h"

#define RING_SLICES 16384

struct trace_ring {
    pthread_mutex_t lock;
    uint64_t added;
    struct lane_slice slices[RING_SLICES];
};

struct trace_ring *trace_ring_create(void)
{
    struct trace_ring *ring = malloc(sizeof *ring);
    if (ring) {
        ring->added = 0;
        pthread_mutex_init(&ring->lock, NULL);
    }
    return ring;
}

void trace_ring_destroy(struct trace_ring *ring)
{
    free(ring);
}

void trace_ring_add(struct trace_ring *ring, struct lane_slice slice)
{
    pthread_mutex_lock(&ring->lock);
    ring->slices[ring->added++ % RING_SLICES] = slice;
    pthread_mutex_unlock(&ring->lock);
}

static void append(const struct trace_ring *ring, uint64_t unread, struct trace_reading *reading)
{
    size_t count = min_u64(unread, RING_SLICES);
    struct lane_slice *slices = realloc(reading->slices, (reading->count + count) * sizeof *slices);
    reading->lost += unread - (slices ? count : 0);
    reading->slices = slices ? slices : reading->slices;
    for (uint64_t i = ring->added - count; slices && i < ring->added; i++)
        slices[reading->count++] = ring->slices[i % RING_SLICES];
}

void trace_ring_read(struct trace_ring *ring, uint64_t *cursor, struct trace_reading *reading)
{
    pthread_mutex_lock(&ring->lock);
    if (reading && ring->added > *cursor)
        append(ring, ring->added - *cursor, reading);
    *cursor = ring->added;
    pthread_mutex_unlock(&ring->lock);
}
