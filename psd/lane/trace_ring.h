/* The newest spans of what a job's lanes did, for the workers that write a timeline. The lanes add
 * and the job's thread reads, since asking a busy lane would hold up the tokens. Any thread may
 * call. */
#pragma once

#include "proto/span.h"

/* NULL when out of memory. Free it with free(). */
struct trace_ring *trace_ring_create(uint32_t lane_count);
void trace_ring_add(struct trace_ring *ring, struct span span);

/* Returns the spans that were added since `*cursor` and are still there, which the caller frees.
 * Moves the cursor past all, also those that were overwritten. */
struct span *trace_ring_read(struct trace_ring *ring, uint64_t *cursor, size_t *count);
