/* The row files beside a part, as docs/checkpoints.md describes them. Every call blocks. */
#pragma once

#include "psd/store/format.h"

struct part_path row_file_path(const char *folder, struct part part, struct row_link link);

/* The id in what follows the part in a row file's name, or 0 if it is none's. */
uint64_t row_file_id(const char *rest);

/* Writes the cuts to a new file, and then the part, which names it. Until that has appeared the
 * file counts for nothing. */
int checkpoint_write_rows(const char *folder, const struct tensors *tensors, struct row_save *rows,
                          struct error *error);

/* Reads exactly `size` bytes of any file of a checkpoint. */
enum part_state file_read_at(int fd, const char *path, void *to, size_t size, uint64_t offset,
                             struct error *error);

/* Reads, checks and sifts the next block, unless the reading is over. An error names the file. */
enum part_state row_file_read(const char *folder, struct row_reading *reading, struct error *error);

/* Reads all rows of a part. Those that find no room count as PART_UNREADABLE. */
enum part_state checkpoint_read_rows(const char *folder, struct part part,
                                     const struct row_load *rows, struct error *error);
