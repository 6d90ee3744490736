/* Files in the safetensors format: a 64-bit length, a JSON header of that length, and the tensors
 * end to end, all little-endian. The reader trusts nothing in the file; the writer replaces a file
 * only with a whole one. */
#pragma once

#include <stdbool.h>

#include "proto/base/atomic_file.h"
#include "proto/base/error.h"

#define SAFETENSORS_MAX_HEADER_BYTES 100000000 /* the format's own limit */
#define SAFETENSORS_MAX_RANK 16

enum dtype {
    DTYPE_F32,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_F64,
    DTYPE_I64,
    DTYPE_U64,
    DTYPE_I32,
    DTYPE_U32,
    DTYPE_I16,
    DTYPE_U16,
    DTYPE_I8,
    DTYPE_U8,
    DTYPE_BOOL,
    DTYPE_F8_E4M3,
    DTYPE_F8_E5M2,
};

struct stored_tensor {
    const char *name; /* UTF-8 */
    enum dtype dtype;
    int rank;
    int64_t shape[SAFETENSORS_MAX_RANK];
    const void *data; /* need not be aligned */
};

/* A list of these ends with {0}. */
struct metadata {
    const char *key, *value;
};

/* As the format spells it: "F32". */
const char *dtype_name(enum dtype dtype);

uint64_t stored_tensor_count(const struct stored_tensor *tensor);
uint64_t stored_tensor_bytes(const struct stored_tensor *tensor);

/* Converts every element of an F32, F16, BF16 or F64 tensor; refuses other types. */
int stored_tensor_to_floats(const struct stored_tensor *tensor, float *to, struct error *error);

/* Reading. Whatever a file hands out is valid until it is closed. */

struct safetensors;

/* Reads the header, and maps the rest. Errors name the path. A failure sets errno: to 0 if what the
 * file holds is at fault, rather than the reading. */
struct safetensors *safetensors_open(const char *path, struct error *error);

/* Copies a tensor of an opened file. A disk that fails here is an error, with errno as above, where
 * touching `data` would be a SIGBUS. */
int safetensors_read(const struct safetensors *file, const struct stored_tensor *tensor, void *to,
                     struct error *error);

/* Reads from memory, which must outlive the result. */
struct safetensors *safetensors_parse(const void *bytes, size_t size, struct error *error);

/* Accepts NULL. */
void safetensors_close(struct safetensors *file);

/* Tensors are numbered in the order of their data. */
size_t safetensors_count(const struct safetensors *file);
const struct stored_tensor *safetensors_at(const struct safetensors *file, size_t index);

/* Both return NULL if there is no such entry. */
const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name);
const char *safetensors_metadata(const struct safetensors *file, const char *key);

/* Writing. `metadata` may be NULL. Errors name the path, and leave any older file as it was. */

int safetensors_write(const char *path, const struct stored_tensor *tensors, size_t count,
                      const struct metadata *metadata, struct error *error);

/* For data that lies in pieces: writes the header alone, ignoring each tensor's `data`. The caller
 * then writes the tensors' bytes in the same order, and commits the file. */
int safetensors_write_header(struct atomic_file *file, const struct stored_tensor *tensors,
                             size_t count, const struct metadata *metadata, struct error *error);
