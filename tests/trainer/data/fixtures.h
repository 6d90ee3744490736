/* Small data sets written into the working directory, and ways to look at what they load as. */
#pragma once

#include "tests/unit/testing.h"
#include "trainer/data/loader.h"

/* What data sets have logged since the last open_data() or open_failure(). */
extern char logged[16384];

struct dataset *open_data(const char *path);

/* The message with which opening fails. */
const char *open_failure(const char *path);

/* Makes the folders above the file too. */
void write_file(const char *path, const void *bytes, size_t size);
void write_text(const char *path, const char *text);
void flip_bit(const char *path, long offset);
long file_size(const char *path);

/* An IDX file of bytes, gzipped if its name says so. */
void write_idx(const char *path, int rank, const uint32_t *sizes, const uint8_t *data, size_t size);

/* PREFIX-images-idx3-ubyte and PREFIX-labels-idx1-ubyte, each followed by `suffix`. Pixel j of
 * image i is idx_pixel(i, j), and its label is i % 10. */
void write_idx_pair(const char *prefix, const char *suffix, int count, int height, int width);

/* Never 0, and at j = 0 it is i + 1 for the first 255 images. */
uint8_t idx_pixel(int i, int j);

/* Images of one grey value throughout. Free the result. */
uint8_t *encode_png(int width, int height, uint8_t value, size_t *size);
uint8_t *encode_jpeg(int width, int height, uint8_t value, size_t *size);
void write_png(const char *path, int width, int height, uint8_t value);

struct loader *open_loader(struct dataset *dataset, struct loader_options options);

/* Loads positions 0 to `count` of a split in batches of 7, resized to 4x4, and gives each good
 * image's first byte and its label. Returns how many there were. */
int load_all(struct dataset *dataset, enum data_split split, int count, int *values, int *labels);

/* The message with which loading the split's first epoch fails. */
const char *load_failure(struct dataset *dataset, enum data_split split);
