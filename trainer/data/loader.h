/* A loader turns slices of a data set's streams into batches, ahead of time where it can. */
#pragma once

#include "trainer/data/dataset.h"

enum {
    LOADER_MAX_HELD = 2
};

/* Always batch_size rows, of which the first `count` are the slice's images in order, less any
 * broken ones. The other rows have label -1 and repeat those images, so that batch statistics stay
 * sensible; if `count` is 0 they are black, and in synthetic data they are more noise. */
struct batch {
    const uint8_t *images; /* NHWC, dense */
    const int32_t *labels;
    int count;
    int slot; /* the loader's own */
};

struct loader_stats {
    int64_t images;  /* handed out */
    int64_t skipped; /* left out as broken, each time that they came up */
    int64_t wait_ns; /* spent inside loader_get() */
    int64_t misses;  /* slices that no forecast had named */
};

/* One thread at a time may call a loader. A data set may have several. */
struct loader;

struct loader *loader_create(struct dataset *dataset, const struct loader_options *options,
                             struct error *error);

/* Every batch lies in this page-aligned range, which lasts as long as the loader and may be pinned
 * for copies to a device. */
void *loader_memory(const struct loader *loader, size_t *size_bytes);

/* Prefetches `count` samples from `first`, and later slices of that length at distances of `stride`
 * (0: none), in place of any earlier forecast. Returns at once. A `count` of 0 cancels. A wrong
 * forecast only costs time. Call it after getting the slice before, since it drops what it does
 * not name. Getting a slice that it names moves it on to the next. */
void loader_forecast(struct loader *loader, int64_t first, int count, int64_t stride);

/* True if loader_get() would not wait for this slice. */
bool loader_ready(struct loader *loader, int64_t first, int count);

/* Waits for the slice, working on it meanwhile. A test slice is cut off at the end of the set. The
 * batch stays as it is until loader_release(), and LOADER_MAX_HELD may be held at once. Fails if a
 * file cannot be read or fails its checksum, or if most images are broken. */
int loader_get(struct loader *loader, int64_t first, int count, struct batch *batch,
               struct error *error);

void loader_release(struct loader *loader, const struct batch *batch);

struct loader_stats loader_stats(const struct loader *loader);

/* `loader` may be NULL. */
void loader_destroy(struct loader *loader);
