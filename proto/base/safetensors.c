#include "proto/base/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/bf16.h"
#include "proto/base/half.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are stored as they lie");

#define METADATA_KEY "__metadata__"
#define LENGTH_BYTES sizeof(uint64_t)
#define TELLING_BYTES 64 /* enough to name a file of another kind */

static const struct {
    const char *name;
    unsigned bytes;
} dtypes[] = {
    [DTYPE_F32] = {"F32", 4},   [DTYPE_F16] = {"F16", 2},         [DTYPE_BF16] = {"BF16", 2},
    [DTYPE_F64] = {"F64", 8},   [DTYPE_I64] = {"I64", 8},         [DTYPE_U64] = {"U64", 8},
    [DTYPE_I32] = {"I32", 4},   [DTYPE_U32] = {"U32", 4},         [DTYPE_I16] = {"I16", 2},
    [DTYPE_U16] = {"U16", 2},   [DTYPE_I8] = {"I8", 1},           [DTYPE_U8] = {"U8", 1},
    [DTYPE_BOOL] = {"BOOL", 1}, [DTYPE_F8_E4M3] = {"F8_E4M3", 1}, [DTYPE_F8_E5M2] = {"F8_E5M2", 1},
};

struct safetensors {
    json_t *header; /* owns the names and the metadata */
    int fd;         /* or -1 */
    char *mapping;
    size_t mapping_bytes;
    size_t count;
    struct stored_tensor *tensors; /* in the order of their data */
    const struct stored_tensor **by_name;
};

const char *dtype_name(enum dtype dtype)
{
    return dtypes[dtype].name;
}

uint64_t stored_tensor_count(const struct stored_tensor *tensor)
{
    uint64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count *= (uint64_t)tensor->shape[i];
    return count;
}

uint64_t stored_tensor_bytes(const struct stored_tensor *tensor)
{
    return stored_tensor_count(tensor) * dtypes[tensor->dtype].bytes;
}

int stored_tensor_to_floats(const struct stored_tensor *tensor, float *to, struct error *error)
{
    const char *from = tensor->data;
    uint64_t count = stored_tensor_count(tensor);
    uint16_t half;
    double wide;
    switch (tensor->dtype) {
    case DTYPE_F32:
        if (count > 0)
            memcpy(to, from, count * sizeof *to);
        return 0;
    case DTYPE_F16:
    case DTYPE_BF16:
        for (uint64_t i = 0; i < count; i++) {
            memcpy(&half, from + i * sizeof half, sizeof half);
            to[i] = tensor->dtype == DTYPE_F16 ? half_to_float(half) : bf16_to_float(half);
        }
        return 0;
    case DTYPE_F64:
        for (uint64_t i = 0; i < count; i++) {
            memcpy(&wide, from + i * sizeof wide, sizeof wide);
            to[i] = (float)wide;
        }
        return 0;
    default:
        return error_set(error, "tensor '%.200s' is %s; convert it to F32, F16, BF16 or F64",
                         tensor->name, dtype_name(tensor->dtype));
    }
}

/* -1 for anything but a whole number of 0 or more. */
static int64_t natural_at(const json_t *array, size_t index)
{
    const json_t *item = json_array_get(array, index);
    return json_is_integer(item) && json_integer_value(item) >= 0 ? json_integer_value(item) : -1;
}

static int parse_type_and_shape(struct stored_tensor *tensor, const json_t *entry,
                                struct error *error)
{
    const char *type = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape");
    if (!type || !json_is_array(shape))
        return error_set(error, "it lacks a dtype or a shape");
    size_t dtype = 0;
    while (dtype < COUNT_OF(dtypes) && strcmp(dtypes[dtype].name, type) != 0)
        dtype++;
    if (dtype == COUNT_OF(dtypes))
        return error_set(error, "its dtype '%.40s' is not supported", type);
    if (json_array_size(shape) > SAFETENSORS_MAX_RANK)
        return error_set(error, "it has more than %d dimensions", SAFETENSORS_MAX_RANK);

    tensor->dtype = (enum dtype)dtype;
    tensor->rank = (int)json_array_size(shape);
    int64_t bytes = dtypes[dtype].bytes;
    for (int i = 0; i < tensor->rank; i++) {
        tensor->shape[i] = natural_at(shape, (size_t)i);
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return error_set(error, "its shape is negative, fractional or too large");
    }
    return 0;
}

static int parse_tensor(struct stored_tensor *tensor, const json_t *entry, const char *data,
                        uint64_t data_bytes, struct error *error)
{
    if (parse_type_and_shape(tensor, entry, error) < 0)
        return -1;
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t begin = natural_at(offsets, 0), end = natural_at(offsets, 1);
    if (json_array_size(offsets) != 2 || begin < 0 || end < begin)
        return error_set(error, "its data_offsets are not a range");
    if ((uint64_t)(end - begin) != stored_tensor_bytes(tensor))
        return error_set(error, "it has %" PRId64 " bytes, and its shape needs %" PRIu64,
                         end - begin, stored_tensor_bytes(tensor));
    if ((uint64_t)end > data_bytes)
        return error_set(error,
                         "the file is cut short: the data ends at byte %" PRIu64 " of %" PRId64,
                         data_bytes, end);
    tensor->data = data + begin;
    return 0;
}

static int check_metadata(json_t *metadata, struct error *error)
{
    if (!json_is_object(metadata) && !json_is_null(metadata))
        return error_set(error, "its metadata is not an object");
    for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at)) {
        if (!json_is_string(json_object_iter_value(at)))
            return error_set(error, "its metadata '%.200s' is not a string",
                             json_object_iter_key(at));
    }
    return 0;
}

static int compare_places(const void *left, const void *right)
{
    const struct stored_tensor *a = left, *b = right;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    int order = (stored_tensor_count(a) > 0) - (stored_tensor_count(b) > 0); /* empty ones first */
    return order ? order : strcmp(a->name, b->name);
}

static int compare_names(const void *left, const void *right)
{
    const struct stored_tensor *const *a = left, *const *b = right;
    return strcmp((*a)->name, (*b)->name);
}

static int parse_entries(struct safetensors *file, const char *data, uint64_t data_bytes,
                         struct error *error)
{
    json_t *header = file->header;
    file->tensors = calloc(json_object_size(header) + 1, sizeof *file->tensors);
    file->by_name = calloc(json_object_size(header) + 1, sizeof(void *));
    if (!file->tensors || !file->by_name)
        return error_set(error, "out of memory");
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const char *name = json_object_iter_key(at);
        if (strcmp(name, METADATA_KEY) == 0) {
            if (check_metadata(json_object_iter_value(at), error) < 0)
                return -1;
            continue;
        }
        struct stored_tensor *tensor = &file->tensors[file->count++];
        tensor->name = name;
        if (parse_tensor(tensor, json_object_iter_value(at), data, data_bytes, error) < 0)
            return error_wrap(error, "tensor '%.200s'", name);
    }

    qsort(file->tensors, file->count, sizeof *file->tensors, compare_places);
    uint64_t covered = 0;
    for (size_t i = 0; i < file->count; i++) {
        const struct stored_tensor *tensor = &file->tensors[i];
        if (tensor->data != data + covered)
            return error_set(error, "tensor '%.200s' overlaps another or follows a gap",
                             tensor->name);
        covered += stored_tensor_bytes(tensor);
        file->by_name[i] = tensor;
    }
    if (covered != data_bytes)
        return error_set(error, "it has %" PRIu64 " stray byte%s after its last tensor",
                         data_bytes - covered, plural(data_bytes - covered));
    qsort(file->by_name, file->count, sizeof(void *), compare_names);
    return 0;
}

static bool starts_with(const char *bytes, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(bytes, prefix, strlen(prefix)) == 0;
}

static int refuse_foreign(const char *bytes, size_t size, struct error *error)
{
    if (starts_with(bytes, size, "PK\3\4") || starts_with(bytes, size, "\x80\2"))
        return error_set(error, "it is a zip archive or a pickle, as torch.save writes; "
                                "save it with safetensors.torch.save_file instead");
    if (starts_with(bytes, size, "version https://git-lfs"))
        return error_set(error, "it is only a Git LFS pointer; fetch the file with git lfs pull");
    return error_set(error, size ? "it is not a safetensors file" : "it is empty");
}

/* `bytes` are the file's as far as the end of its header, and its data is to lie after `base`. */
static int parse(struct safetensors *file, const char *bytes, const char *base, size_t size,
                 struct error *error)
{
    uint64_t header_bytes;
    if (size <= LENGTH_BYTES || bytes[LENGTH_BYTES] != '{')
        return refuse_foreign(bytes, size, error);
    memcpy(&header_bytes, bytes, LENGTH_BYTES);
    if (header_bytes > SAFETENSORS_MAX_HEADER_BYTES)
        return error_set(error, "its header claims %" PRIu64 " bytes, and the limit is %d",
                         header_bytes, SAFETENSORS_MAX_HEADER_BYTES);
    if (header_bytes > size - LENGTH_BYTES)
        return error_set(error, "the file is cut short inside its header");

    json_error_t problem;
    file->header = json_loadb(bytes + LENGTH_BYTES, header_bytes, JSON_REJECT_DUPLICATES, &problem);
    if (!file->header)
        return error_set(error, "its header is damaged at byte %d: %s", problem.position,
                         problem.text);
    uint64_t data_at = LENGTH_BYTES + header_bytes;
    return parse_entries(file, base + data_at, size - data_at, error);
}

static struct safetensors *create(struct error *error)
{
    struct safetensors *file = calloc(1, sizeof *file);
    if (file)
        file->fd = -1;
    else
        error_format(error, "out of memory");
    return file;
}

struct safetensors *safetensors_parse(const void *bytes, size_t size, struct error *error)
{
    struct safetensors *file = create(error);
    if (file && parse(file, bytes, bytes, size, error) < 0) {
        safetensors_close(file);
        file = NULL;
    }
    return file;
}

/* The functions below set errno on failure: to 0 if the file itself is at fault. */

static int read_at(int fd, char *to, size_t size, uint64_t offset, struct error *error)
{
    for (size_t done = 0; done < size;) {
        errno = 0;
        ssize_t more = pread(fd, to + done, size - done, (off_t)(offset + done));
        if (more <= 0 && errno != EINTR)
            return error_set(error, "%s", errno ? strerror(errno) : "the file is cut short");
        done += more > 0 ? (size_t)more : 0;
    }
    return 0;
}

static int map_file(struct safetensors *file, const char *path, struct error *error)
{
    struct stat status;
    file->fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->fd < 0 || fstat(file->fd, &status) < 0)
        return error_set(error, "%s", strerror(errno));
    errno = 0;
    if (!S_ISREG(status.st_mode))
        return error_set(error, "it is %s, not a file",
                         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    if (status.st_size == 0)
        return 0;
    void *pages = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file->fd, 0);
    if (pages == MAP_FAILED)
        return error_set(error, "%s", strerror(errno));
    file->mapping = pages;
    file->mapping_bytes = (size_t)status.st_size;
    return 0;
}

static int read_header(struct safetensors *file, struct error *error)
{
    size_t size = file->mapping_bytes;
    uint64_t header_bytes = 0;
    if (read_at(file->fd, (char *)&header_bytes, min_u64(size, LENGTH_BYTES), 0, error) < 0)
        return -1;
    if (header_bytes > min_u64(size, SAFETENSORS_MAX_HEADER_BYTES))
        header_bytes = 0;
    size_t wanted = min_u64(size, LENGTH_BYTES + max_u64(header_bytes, TELLING_BYTES));
    char *head = malloc(wanted + 1);
    if (!head)
        return error_set(error, "out of memory");
    int result = read_at(file->fd, head, wanted, 0, error);
    if (result == 0) {
        errno = 0;
        result = parse(file, head, file->mapping, size, error);
        errno = errno == ENOMEM ? ENOMEM : 0;
    }
    free(head);
    return result;
}

struct safetensors *safetensors_open(const char *path, struct error *error)
{
    struct safetensors *file = create(error);
    if (file && map_file(file, path, error) == 0 && read_header(file, error) == 0)
        return file;
    int code = errno;
    safetensors_close(file);
    error_prepend(error, "cannot read %s", path);
    errno = code;
    return NULL;
}

int safetensors_read(const struct safetensors *file, const struct stored_tensor *tensor, void *to,
                     struct error *error)
{
    return read_at(file->fd, to, stored_tensor_bytes(tensor),
                   (uint64_t)((const char *)tensor->data - file->mapping), error);
}

void safetensors_close(struct safetensors *file)
{
    if (!file)
        return;
    if (file->mapping)
        munmap(file->mapping, file->mapping_bytes);
    if (file->fd >= 0)
        close(file->fd);
    json_decref(file->header);
    free(file->tensors);
    free(file->by_name);
    free(file);
}

size_t safetensors_count(const struct safetensors *file)
{
    return file->count;
}

const struct stored_tensor *safetensors_at(const struct safetensors *file, size_t index)
{
    return &file->tensors[index];
}

const struct stored_tensor *safetensors_find(const struct safetensors *file, const char *name)
{
    const struct stored_tensor wanted = {.name = name}, *key = &wanted;
    const struct stored_tensor **found =
        bsearch(&key, file->by_name, file->count, sizeof(void *), compare_names);
    return found ? *found : NULL;
}

const char *safetensors_metadata(const struct safetensors *file, const char *key)
{
    return json_string_value(json_object_get(json_object_get(file->header, METADATA_KEY), key));
}

static int describe_metadata(json_t *header, const struct metadata *metadata, struct error *error)
{
    if (!metadata || !metadata->key)
        return 0;
    json_t *object = json_object();
    if (json_object_set_new(header, METADATA_KEY, object) < 0)
        return error_set(error, "out of memory");
    for (; metadata->key; metadata++) {
        if (json_object_set_new(object, metadata->key, json_string(metadata->value)) < 0)
            return error_set(error, "metadata '%.200s' is not UTF-8", metadata->key);
    }
    return 0;
}

static int describe_tensors(json_t *header, const struct stored_tensor *tensors, size_t count,
                            struct error *error)
{
    json_int_t begin = 0;
    for (const struct stored_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (json_object_get(header, tensor->name) || strcmp(tensor->name, METADATA_KEY) == 0)
            return error_set(error, "the tensor name '%.200s' is taken", tensor->name);
        json_t *shape = json_array();
        for (int i = 0; i < tensor->rank; i++)
            json_array_append_new(shape, json_integer(tensor->shape[i]));
        bool whole = json_array_size(shape) == (size_t)tensor->rank;
        json_int_t end = begin + (json_int_t)stored_tensor_bytes(tensor);
        json_t *entry = json_pack("{ss so s[II]}", "dtype", dtype_name(tensor->dtype), "shape",
                                  shape, "data_offsets", begin, end);
        if (json_object_set_new(header, tensor->name, entry) < 0 || !whole)
            return error_set(error, "the tensor name '%.200s' is not UTF-8, or memory ran out",
                             tensor->name);
        begin = end;
    }
    return 0;
}

static char *format_header(const struct stored_tensor *tensors, size_t count,
                           const struct metadata *metadata, struct error *error)
{
    char *text = NULL;
    json_t *header = json_object();
    if (describe_metadata(header, metadata, error) == 0 &&
        describe_tensors(header, tensors, count, error) == 0) {
        text = json_dumps(header, JSON_COMPACT);
        if (!text)
            error_format(error, "out of memory");
    }
    json_decref(header);
    return text;
}

int safetensors_write_header(struct atomic_file *file, const struct stored_tensor *tensors,
                             size_t count, const struct metadata *metadata, struct error *error)
{
    char *text = format_header(tensors, count, metadata, error);
    if (!text)
        return error_wrap(error, "cannot write %s", atomic_file_path(file));
    size_t length = strlen(text);
    uint64_t padded = round_up(length, 8); /* with spaces, so that the data is aligned */
    int result = 0;
    if (padded > SAFETENSORS_MAX_HEADER_BYTES)
        result = error_set(error, "cannot write %s: its header would pass the limit of %d bytes",
                           atomic_file_path(file), SAFETENSORS_MAX_HEADER_BYTES);
    else if (atomic_file_write(file, &padded, sizeof padded, error) < 0 ||
             atomic_file_write(file, text, length, error) < 0 ||
             atomic_file_write(file, "       ", padded - length, error) < 0)
        result = -1;
    free(text);
    return result;
}

int safetensors_write(const char *path, const struct stored_tensor *tensors, size_t count,
                      const struct metadata *metadata, struct error *error)
{
    struct atomic_file *file = atomic_file_open(path, error);
    int result = file ? safetensors_write_header(file, tensors, count, metadata, error) : -1;
    for (size_t i = 0; i < count && result == 0; i++)
        result = atomic_file_write(file, tensors[i].data, stored_tensor_bytes(&tensors[i]), error);
    if (result == 0)
        return atomic_file_commit(file, error);
    atomic_file_discard(file);
    return -1;
}
