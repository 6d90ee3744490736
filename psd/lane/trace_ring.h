/* The newest slices of what one lane did, for the workers that write a timeline. The lane adds and
 * the job's thread reads, since asking a busy lane would hold up the tokens. Any thread may call.
 */
#ifndef PSD_LANE_TRACE_RING_H
#define PSD_LANE_TRACE_RING_H

#include <stddef.h>

#include "proto/lane_slice.h"

struct trace_ring;

/* Starts as zeros. The reader frees `slices`. */
struct trace_reading {
    struct lane_slice *slices;
    size_t count;
    uint64_t lost; /* overwritten before they were read */
};

struct trace_ring *trace_ring_create(void);
void trace_ring_destroy(struct trace_ring *ring); /* which may be NULL */

void trace_ring_add(struct trace_ring *ring, struct lane_slice slice);

/* Appends what was added since `cursor` to `reading`, unless that is NULL, and moves the cursor. */
void trace_ring_read(struct trace_ring *ring, uint64_t *cursor, struct trace_reading *reading);

#endif
