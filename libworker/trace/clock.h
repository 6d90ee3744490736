/* Another host's clock, as round trips tell it. Nothing here reads a clock. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define CLOCK_ANCHORS 64

/* At the local time `at_ns`, the other clock was ahead by `offset_ns`, give or take `error_ns`. */
struct clock_reading {
    int64_t at_ns, offset_ns, error_ns;
};

/* Starts as zeros, which is the local clock. It keeps the best reading of every few seconds, and
 * ever fewer of the older ones. */
struct far_clock {
    struct clock_reading anchors[CLOCK_ANCHORS]; /* the oldest first */
    unsigned count;
    int64_t period_start_ns; /* of the newest */
};

/* A request left and its answer came at these local times, and the other clock read `far_ns` in
 * between. Times are from 0 to 2^62. */
void far_clock_note(struct far_clock *clock, int64_t asked_ns, int64_t far_ns, int64_t answered_ns);

/* The newest reading; zeros if there is none. */
struct clock_reading far_clock_latest(const struct far_clock *clock);

/* What the other clock read at a local time. It follows the drift between readings. */
int64_t far_clock_at(const struct far_clock *clock, int64_t local_ns);
