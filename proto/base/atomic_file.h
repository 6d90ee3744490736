/* Writes a file under a temporary name and then renames it, so that a crash or a full disk leaves
 * either the old file or the whole new one. A symbolic link is followed. A device or a pipe, such
 * as /dev/stdout, is written directly. Errors name the path. */
#pragma once

#include "proto/base/error.h"

/* A temporary name is the final one, a dot, 8 hexadecimal digits and this. */
#define ATOMIC_FILE_SUFFIX ".tmp"

struct atomic_file;

/* A failure also sets errno. */
struct atomic_file *atomic_file_open(const char *path, struct error *error);

/* Whether the path can be written, which leaves it as it is. A pipe is taken on trust. */
int atomic_file_check(const char *path, struct error *error);

const char *atomic_file_path(const struct atomic_file *file);

/* Small writes are buffered. After a failure, discard the file. */
int atomic_file_write(struct atomic_file *file, const void *data, size_t size, struct error *error);

/* Syncs the file, renames it and syncs its folder. Frees `file` even on failure. */
int atomic_file_commit(struct atomic_file *file, struct error *error);

/* Removes what was written, and frees `file`, which may be NULL. */
void atomic_file_discard(struct atomic_file *file);

/* Opens, writes and commits. */
int atomic_file_save(const char *path, const void *data, size_t size, struct error *error);

/* As mkdir -p, and durably. */
int make_folders(const char *path, struct error *error);

/* Makes the folder's entries durable. Returns -1 and sets errno on failure. */
int sync_folder(const char *path);
