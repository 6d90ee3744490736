/* Data sets, and loaders that turn them into batches. Nothing here knows of models, back ends or
 * the parameter server.
 *
 * The training stream is endless: with N images, sample p is place p % N of a seeded shuffle of
 * epoch p / N, and its augmentation depends on the seed and p alone. So any loader on any host
 * gives the same bytes for a sample, whatever its slices and threads. The test stream is the test
 * set in order, once, with no augmentation. */
#ifndef PSD_DATA_DATA_H
#define PSD_DATA_DATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/base/error.h"
#include "proto/base/log.h"
#include "trainer/data/names.h"

enum data_split {
    DATA_TRAIN,
    DATA_TEST,
};

enum augment_kind {
    AUGMENT_NONE,
    AUGMENT_FLIP,     /* mirror half of the images */
    AUGMENT_CROP,     /* pad with black, crop at random to the same size, flip */
    AUGMENT_IMAGENET, /* crop 8% to 100% of the area at aspect 3/4 to 4/3, resize, flip */
};

/* "none", "flip", "crop" and "imagenet", then NULL. */
extern const char *const augment_names[];

struct augment {
    enum augment_kind kind;
    int pad; /* AUGMENT_CROP: on each side, in pixels of the batch's images */
};

struct data_info {
    char name[64]; /* for people: "fashion-mnist (IDX)" */
    /* The same wherever the same data lies, and readable in a message:
     * "IDX, 60000 images, 10 classes, id 3fa2c91b". It covers the training set only. */
    char fingerprint[96];
    bool synthetic;
    int64_t train_count; /* either may be 0, but not both */
    int64_t test_count;
    int classes;            /* batches have labels from 0, whatever the files have */
    int channels;           /* 1 or 3 */
    int height, width;      /* 0 for photographs, which have no size of their own */
    float mean[3], std[3];  /* of pixels scaled to 0..1. With one channel, all three are alike */
    struct augment augment; /* what suits this data */

    struct class_names class_names; /* one for each class; none if synthetic */
    /* With a test_count of 0: what may be meant as the test set, but gives no labelled image. Else
     * NULL. */
    char *unusable_test;
};

/* The grey of a colour, by ITU-R BT.601. */
static inline float luma(float red, float green, float blue)
{
    return 0.299F * red + 0.587F * green + 0.114F * blue;
}

struct dataset;

/* Recognises the format of a folder or file from its contents, and indexes it. `log` must outlive
 * the data set, and hears on any thread of a read that hangs. Returns NULL on failure. */
struct dataset *dataset_open(const char *path, const struct log *log, struct error *error);

/* Random images, grey or colour, of any size a loader asks for, with no test set. `train_count`
 * only gives an epoch its length. A batch costs nothing: it points into a pool that never changes.
 */
struct dataset *dataset_synthetic(int classes, int64_t train_count, struct error *error);

const struct data_info *dataset_info(const struct dataset *dataset);

/* `places` has a number for each class. The first returns a class that has images in the split and
 * a negative number, or -1 if there is none. Only then, and before any loader exists, may the
 * second make those numbers the split's labels. */
int dataset_class_without_place(const struct dataset *dataset, enum data_split split,
                                const int *places);
void dataset_relabel(struct dataset *dataset, enum data_split split, const int *places);

/* The distinct images that its loaders have found broken so far. Each was named in the log. */
int64_t dataset_broken(const struct dataset *dataset);

/* After its loaders. `dataset` may be NULL. */
void dataset_close(struct dataset *dataset);

enum {
    LOADER_MAX_HELD = 2
};

struct loader_options {
    enum data_split split;
    int batch_size;         /* the rows of a batch, and so the longest slice */
    int height, width;      /* images of another size are resized */
    int channels;           /* 0: the data's own. 3 turns grey into colour, and 1 the reverse */
    struct augment augment; /* ignored for DATA_TEST */
    uint64_t seed;          /* the same for all workers of a job */
    int threads;            /* that prefetch. 0: what suits the data and the host */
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

#endif
