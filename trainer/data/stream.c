#include "trainer/data/stream.h"

#include "proto/base/util.h"

enum {
    ROUNDS = 8,
    MIN_HALF_BITS = 3, /* narrower halves mix badly */
};

static uint64_t mix(uint64_t value)
{
    return random_next(&value);
}

/* A Feistel network permutes the numbers below a power of four. Applying it again until the result
 * is below `count` permutes just those. */
int64_t stream_image(uint64_t seed, int64_t position, int64_t count)
{
    int half_bits = MIN_HALF_BITS;
    while ((uint64_t)(count - 1) >> half_bits >> half_bits)
        half_bits++;
    uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    uint64_t key = mix(mix(~seed) + (uint64_t)(position / count));

    uint64_t image = position % count;
    do {
        uint64_t high = image >> half_bits;
        uint64_t low = image & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t next = high ^ (mix(key + (round << 32) + low) & mask);
            high = low;
            low = next;
        }
        image = high << half_bits | low;
    } while (image >= (uint64_t)count);
    return (int64_t)image;
}

uint64_t stream_random_state(uint64_t seed, int64_t position)
{
    return mix(mix(seed) + (uint64_t)position);
}
