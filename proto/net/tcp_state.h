/* What the kernel tells of a TCP connection. Its header for that clashes with libuv's. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct tcp_state {
    uint32_t round_trip_us; /* the shortest of late */
    uint32_t window_segments, unsent_bytes;
    uint64_t flying_bytes;         /* sent and not acknowledged, in whole segments */
    uint64_t acked_bytes, busy_us; /* it is busy while a byte is unsent or unacknowledged */
};

/* What the kernel does not tell is 0. */
struct tcp_state tcp_state_of(int fd);

bool tcp_uses_bbr(int fd);
