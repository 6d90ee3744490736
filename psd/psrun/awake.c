#include "psd/psrun/awake.h"

#define LONGEST_GAP_MS 250

uint64_t awake_ms(void)
{
    static uint64_t total_ms = 1, read_ms;
    uint64_t now_ms = monotonic_ns() / 1000000;
    total_ms += min_u64(now_ms - read_ms, LONGEST_GAP_MS);
    read_ms = now_ms;
    return total_ms;
}

uint64_t awake_silence_ms(struct channel *channel, uint64_t *heard_ms)
{
    uint64_t now_ms = awake_ms();
    if (channel->heard || !*heard_ms)
        *heard_ms = now_ms;
    channel->heard = false;
    return now_ms - *heard_ms;
}
