#include "psd/store/format.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define NEWEST_VERSION 4
#define TABLES_VERSION 4
#define CHAIN_NAME "row_files"
#define LINK_NUMBERS (sizeof(struct row_link) / sizeof(uint64_t))

/* Outside the checksums, so that a reader may ignore them. Damage can only take one away. */
#define LAST_KEY "last"
#define ENDED_KEY "ended"
#define INITIAL_KEY "initial"

#define READ_TRIES 3
#define READ_PAUSE_US 100000

/* The numbers in the metadata, in the order in which they are hashed. */
enum field {
    FIELD_VERSION,
    FIELD_JOB,
    FIELD_GENERATION,
    FIELD_STEP,
    FIELD_POSITION,
    FIELD_SHARD,
    FIELD_SHARDS,
    FIELD_HEADER_CHECKSUM,
    FIELD_CHECKSUM,
    FIELD_COUNT,
};

static const struct {
    const char *key;
    bool hexadecimal;
} fields[FIELD_COUNT] = {
    {"psd_checkpoint", false}, {"job", true},    {"generation", false}, {"step", false},
    {"position", false},       {"shard", false}, {"shards", false},     {"header_checksum", true},
    {"checksum", true},
};

struct field_text {
    char text[24];
};

/* The update counts and the arrays. The job follows them, so that all are aligned. */
#define MAX_STATE_TENSORS (1 + MAX_TENSOR_ARRAYS)

struct part_path part_path(const char *folder, struct part part)
{
    struct part_path path;
    snprintf(path.text, sizeof path.text,
             "%s%sstep-%09" PRIu64 ".shard-%" PRIu32 "-of-%" PRIu32 ".job-%016" PRIx64 "-%" PRIu64
             ".safetensors",
             folder, *folder && folder[strlen(folder) - 1] != '/' ? "/" : "", part.point.step,
             part.index, part.count, part.point.job, part.point.generation);
    return path;
}

/* Moves *text past `prefix` and the number after it, if they are there. */
static uint64_t take_number(const char **text, const char *prefix, int base)
{
    if (strncmp(*text, prefix, strlen(prefix)) != 0)
        return 0;
    char *end;
    uint64_t number = strtoull(*text + strlen(prefix), &end, base);
    *text = end;
    return number;
}

const char *part_from_name(const char *name, struct part *part)
{
    const char *text = name;
    *part = (struct part){0};
    part->point.step = take_number(&text, "step-", 10);
    part->index = (uint32_t)take_number(&text, ".shard-", 10);
    part->count = (uint32_t)take_number(&text, "-of-", 10);
    part->point.job = take_number(&text, ".job-", 16);
    part->point.generation = take_number(&text, "-", 10);
    struct part_path ours = part_path("", *part);
    size_t length = strlen(ours.text);
    bool valid = part->index < part->count && part->count <= MAX_SHARDS &&
                 (part->point.step | part->point.generation) < MAX_COUNTER;
    return valid && strncmp(name, ours.text, length) == 0 ? name + length : NULL;
}

static struct field_text field_text(enum field field, uint64_t number)
{
    struct field_text result;
    snprintf(result.text, sizeof result.text,
             fields[field].hexadecimal ? "%016" PRIx64 : "%" PRIu64, number);
    return result;
}

static uint64_t field_read(const struct safetensors *file, enum field field)
{
    const char *text = safetensors_metadata(file, fields[field].key);
    return text ? strtoull(text, NULL, fields[field].hexadecimal ? 16 : 10) : 0;
}

static bool field_is(const struct safetensors *file, enum field field, uint64_t number)
{
    const char *text = safetensors_metadata(file, fields[field].key);
    struct field_text expected = field_text(field, number);
    return text && strcmp(text, expected.text) == 0;
}

/* The oldest that can hold the job, so that as many readers as possible take the file. */
static uint64_t version_for(const Pb__Job *spec)
{
    if (spec->n_tables > 0)
        return TABLES_VERSION;
    bool beyond_pytorch = false;
    for (size_t i = 0; i < spec->n_optimizers; i++)
        beyond_pytorch |= spec->optimizers[i]->clip > 0 || spec->optimizers[i]->tensorflow;
    if (spec_is_held(spec) || beyond_pytorch)
        return 3;
    return spec->n_optimizers == 1 && spec->optimizers[0]->kind <= OPTIMIZER_ADAMW ? 1 : 2;
}

/* Works out every field but the last. */
static void describe_header(uint64_t numbers[FIELD_COUNT], uint64_t version, struct part part,
                            const void *job, size_t job_size, const struct row_chain *chain)
{
    numbers[FIELD_VERSION] = version;
    numbers[FIELD_JOB] = part.point.job;
    numbers[FIELD_GENERATION] = part.point.generation;
    numbers[FIELD_STEP] = part.point.step;
    numbers[FIELD_POSITION] = part.point.position;
    numbers[FIELD_SHARD] = part.index;
    numbers[FIELD_SHARDS] = part.count;
    uint64_t seed = XXH3_64bits(numbers, FIELD_HEADER_CHECKSUM * sizeof *numbers);
    if (chain && chain->count > 0)
        seed = XXH3_64bits_withSeed(chain->links, chain->count * sizeof *chain->links, seed);
    numbers[FIELD_HEADER_CHECKSUM] = XXH3_64bits_withSeed(job, job_size, seed);
}

static size_t describe_state(struct stored_tensor stored[MAX_STATE_TENSORS],
                             const struct tensors *tensors)
{
    static const char *const names[MAX_TENSOR_ARRAYS] = {"values", "state.0", "state.1"};
    stored[0] =
        (struct stored_tensor){"updates", DTYPE_U64, 1, {tensors->chunk_count}, tensors->updates};
    for (unsigned i = 0; i < tensors->array_count; i++)
        stored[1 + i] = (struct stored_tensor){names[i],
                                               DTYPE_F32,
                                               1,
                                               {(int64_t)tensors_array_elements(tensors, i)},
                                               tensors->arrays[i]};
    return 1 + tensors->array_count;
}

static uint64_t checksum(uint64_t seed, const struct stored_tensor *stored, size_t count)
{
    for (size_t i = 0; i < count; i++)
        seed = XXH3_64bits_withSeed(stored[i].data, stored_tensor_bytes(&stored[i]), seed);
    return seed;
}

int checkpoint_write(const char *folder, const struct tensors *tensors,
                     const struct row_chain *chain, struct error *error)
{
    struct stored_tensor stored[MAX_STATE_TENSORS + 2];
    size_t first = chain != NULL, count = describe_state(stored + first, tensors);
    if (chain)
        stored[0] = (struct stored_tensor){
            CHAIN_NAME, DTYPE_U64, 2, {chain->count, LINK_NUMBERS}, chain->links};
    uint64_t numbers[FIELD_COUNT];
    describe_header(numbers, version_for(tensors->job.spec), tensors->part, tensors->job.bytes,
                    tensors->job.size, chain);
    numbers[FIELD_CHECKSUM] = checksum(numbers[FIELD_HEADER_CHECKSUM], stored + first, count);
    count += first;
    stored[count++] = (struct stored_tensor){
        "job", DTYPE_U8, 1, {(int64_t)tensors->job.size}, tensors->job.bytes};

    struct field_text texts[FIELD_COUNT];
    struct metadata metadata[FIELD_COUNT + 2] = {{0}};
    for (enum field field = 0; field < FIELD_COUNT; field++) {
        texts[field] = field_text(field, numbers[field]);
        metadata[field] = (struct metadata){fields[field].key, texts[field].text};
    }
    const char *mark = tensors->part.last      ? LAST_KEY
                       : tensors->part.ended   ? ENDED_KEY
                       : tensors->part.initial ? INITIAL_KEY
                                               : NULL;
    metadata[FIELD_COUNT] = (struct metadata){mark, "1"};
    struct part_path path = part_path(folder, tensors->part);
    return safetensors_write(path.text, stored, count, metadata, error);
}

/* After a failure of the safetensors reader. */
static enum part_state state_from_errno(void)
{
    return errno == 0 ? PART_DAMAGED : errno == ENOENT ? PART_GONE : PART_UNREADABLE;
}

/* The checksum covers the version. If it fits one of ours, a higher one is only a flipped bit. */
static bool fits_a_known_version(const struct part_file *file)
{
    uint64_t numbers[FIELD_COUNT];
    for (uint64_t version = 1; version <= NEWEST_VERSION; version++) {
        describe_header(numbers, version, file->part, file->job, file->job_size, &file->chain);
        if (field_is(file->tensors, FIELD_HEADER_CHECKSUM, numbers[FIELD_HEADER_CHECKSUM]))
            return true;
    }
    return false;
}

/* One that is malformed is left out, which the checksum shows. */
static int read_chain(struct part_file *file, struct error *error)
{
    const struct stored_tensor *chain = safetensors_find(file->tensors, CHAIN_NAME);
    uint64_t bytes = chain ? stored_tensor_bytes(chain) : 0;
    if (bytes == 0 || bytes > sizeof file->chain.links || bytes % sizeof(struct row_link) != 0)
        return 0;
    file->chain.count = (uint32_t)(bytes / sizeof(struct row_link));
    return safetensors_read(file->tensors, chain, file->chain.links, error);
}

static enum part_state check_header(struct part_file *file, struct error *error)
{
    if (read_chain(file, error) < 0)
        return state_from_errno();
    const struct stored_tensor *job = safetensors_find(file->tensors, "job");
    if (job && job->dtype == DTYPE_U8 && stored_tensor_bytes(job) <= MAX_JOB_BYTES) {
        file->job_size = stored_tensor_bytes(job);
        file->job = malloc(file->job_size + 1);
        if (!file->job ? error_set(error, "out of memory")
                       : safetensors_read(file->tensors, job, file->job, error) < 0)
            return state_from_errno();
    }
    file->checksum = field_read(file->tensors, FIELD_CHECKSUM);
    file->part.initial = safetensors_metadata(file->tensors, INITIAL_KEY) != NULL;
    file->part.ended = safetensors_metadata(file->tensors, ENDED_KEY) != NULL;
    file->part.point.position = field_read(file->tensors, FIELD_POSITION);
    file->part.last = safetensors_metadata(file->tensors, LAST_KEY) != NULL;
    uint64_t version = field_read(file->tensors, FIELD_VERSION), numbers[FIELD_COUNT];
    if (version > NEWEST_VERSION && !fits_a_known_version(file)) {
        error_format(error,
                     "it has format %" PRIu64 ", and this psd reads up to %d; use a newer psd",
                     version, NEWEST_VERSION);
        return PART_LATER_FORMAT;
    }
    describe_header(numbers, version, file->part, file->job, file->job_size, &file->chain);
    for (enum field field = 0; field < FIELD_CHECKSUM; field++) {
        if (!field_is(file->tensors, field, numbers[field])) {
            error_format(error, "it is damaged or was renamed: its '%s' is wrong",
                         fields[field].key);
            return PART_DAMAGED;
        }
    }
    return PART_GOOD;
}

static enum part_state open_once(struct part_file *file, const char *path, struct part part,
                                 struct error *error)
{
    *file = (struct part_file){.tensors = safetensors_open(path, error), .part = part};
    if (!file->tensors)
        return state_from_errno();
    enum part_state state = check_header(file, error);
    if (state != PART_GOOD) {
        error_prepend(error, "cannot read %s", path);
        part_close(file);
    }
    return state;
}

bool part_should_repeat(enum part_state state, int *tries)
{
    if (state != PART_UNREADABLE || ++*tries == READ_TRIES)
        return false;
    usleep(READ_PAUSE_US);
    return true;
}

enum part_state part_open(struct part_file *file, const char *path, struct part part,
                          struct error *error)
{
    enum part_state state = PART_GOOD;
    int tries = 0;
    do
        state = open_once(file, path, part, error);
    while (part_should_repeat(state, &tries));
    return state;
}

void part_close(struct part_file *file)
{
    safetensors_close(file->tensors);
    free(file->job);
    *file = (struct part_file){0};
}

/* The checksum is taken of the copy, which is what the job goes on from. */
static enum part_state load_state(struct tensors *tensors, const struct safetensors *file,
                                  struct error *error)
{
    struct stored_tensor wanted[MAX_STATE_TENSORS];
    size_t count = describe_state(wanted, tensors);
    for (size_t i = 0; i < count; i++) {
        const struct stored_tensor *found = safetensors_find(file, wanted[i].name);
        if (!found || found->dtype != wanted[i].dtype ||
            stored_tensor_bytes(found) != stored_tensor_bytes(&wanted[i])) {
            error_format(error, "it is damaged: '%s' does not fit its job", wanted[i].name);
            return PART_DAMAGED;
        }
        if (safetensors_read(file, found,
                             i == 0 ? (void *)tensors->updates : tensors->arrays[i - 1], error) < 0)
            return state_from_errno();
    }
    uint64_t seed = field_read(file, FIELD_HEADER_CHECKSUM);
    if (field_is(file, FIELD_CHECKSUM, checksum(seed, wanted, count)))
        return PART_GOOD;
    error_format(error, "it is damaged: its checksum is wrong");
    return PART_DAMAGED;
}

static enum part_state read_once(const char *path, struct part part, uint64_t max_bytes,
                                 struct tensors **tensors, struct error *error)
{
    struct part_file file;
    enum part_state state = open_once(&file, path, part, error);
    if (state != PART_GOOD)
        return state;
    *tensors = tensors_create(file.part, file.job, file.job_size, max_bytes, error);
    state = *tensors ? load_state(*tensors, file.tensors, error) : PART_UNREADABLE;
    if (state != PART_GOOD) {
        error_prepend(error, "cannot read %s", path);
        tensors_destroy(*tensors);
        *tensors = NULL;
    }
    part_close(&file);
    return state;
}

enum part_state checkpoint_read(const char *folder, struct part part, uint64_t max_bytes,
                                struct tensors **tensors, struct error *error)
{
    struct part_path path = part_path(folder, part);
    enum part_state state = PART_GOOD;
    int tries = 0;
    *tensors = NULL;
    do
        state = read_once(path.text, part, max_bytes, tensors, error);
    while (part_should_repeat(state, &tries));
    if (state == PART_UNREADABLE)
        error_format(error, "%s; " UNREADABLE_ADVICE, error->text);
    return state;
}
