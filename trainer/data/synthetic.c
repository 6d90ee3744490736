#include "trainer/data/synthetic.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "trainer/data/format.h"
#include "trainer/data/stream.h"

struct dataset *dataset_synthetic(int classes, int64_t train_count, struct error *error)
{
    if (classes < 1 || classes > MAX_CLASSES || train_count < 1) {
        error_format(error, "synthetic data needs 1 to %d classes, and images", MAX_CLASSES);
        return NULL;
    }
    struct dataset *dataset = calloc(1, sizeof *dataset);
    if (!dataset) {
        error_format(error, "out of memory");
        return NULL;
    }
    const float uniform_std = 0.2898F;
    dataset->info = (struct data_info){
        .name = "synthetic",
        .synthetic = true,
        .train_count = train_count,
        .classes = classes,
        .channels = 3,
        .mean = {0.5F, 0.5F, 0.5F},
        .std = {uniform_std, uniform_std, uniform_std},
    };
    snprintf(dataset->info.fingerprint, sizeof dataset->info.fingerprint,
             "synthetic, %" PRId64 " images, %d classes", train_count, classes);
    return dataset;
}

void synthetic_fill(uint8_t *pool, size_t images, size_t image_bytes, uint64_t seed)
{
    for (size_t i = 0; i < images; i++, pool += image_bytes) {
        uint64_t state = stream_random_state(seed, (int64_t)(i % SYNTHETIC_PERIOD));
        random_next(&state); /* the label's */
        size_t at = 0;
        for (; at + sizeof state <= image_bytes; at += sizeof state) {
            uint64_t bits = random_next(&state);
            memcpy(pool + at, &bits, sizeof bits);
        }
        for (; at < image_bytes; at++)
            pool[at] = (uint8_t)random_next(&state);
    }
}

int32_t synthetic_label(int64_t position, int classes, uint64_t seed)
{
    uint64_t state = stream_random_state(seed, position % SYNTHETIC_PERIOD);
    return (int32_t)(random_next(&state) % classes);
}
