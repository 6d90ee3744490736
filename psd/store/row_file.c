#include "psd/store/row_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define SUFFIX ".%016" PRIx64 ".rows"
#define VERSION 1

struct file_head {
    char magic[8];
    uint64_t version, id;
};

struct block_head {
    uint32_t table, count, floats, zero;
    uint64_t updates, checksum;
};

struct part_path row_file_path(const char *folder, struct part part, struct row_link link)
{
    part.point.step = link.step;
    struct part_path path = part_path(folder, part);
    size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, SUFFIX, link.id);
    return path;
}

uint64_t row_file_id(const char *rest)
{
    uint64_t id = *rest == '.' ? strtoull(rest + 1, NULL, 16) : 0;
    char ours[32];
    snprintf(ours, sizeof ours, SUFFIX, id);
    return strcmp(rest, ours) == 0 ? id : 0;
}

static struct file_head file_head(uint64_t id)
{
    return (struct file_head){{'p', 's', 'd', ' ', 'r', 'o', 'w', 's'}, VERSION, id};
}

/* A block that is sound, but in another place or file, does not pass either. */
static uint64_t checksum(const struct block_head *head, const void *records, uint64_t id,
                         uint64_t offset)
{
    uint64_t seed = XXH3_64bits_withSeed(head, offsetof(struct block_head, checksum), id + offset);
    return XXH3_64bits_withSeed(records, head->count * record_bytes(head->floats), seed);
}

static enum part_state damaged(const char *path, const char *how, struct error *error)
{
    error_format(error, "cannot read %s: it is damaged: %s", path, how);
    return PART_DAMAGED;
}

static enum part_state failed(const char *path, struct error *error)
{
    bool gone = errno == ENOENT;
    error_format(error, "cannot read %s: %s", path, strerror(errno));
    return gone ? PART_GONE : PART_UNREADABLE;
}

/* What can be told without reading them. */
static enum part_state check_sizes(const char *folder, struct part part,
                                   const struct row_chain *chain, struct error *error)
{
    for (uint32_t i = 0; i < chain->count; i++) {
        struct part_path path = row_file_path(folder, part, chain->links[i]);
        struct stat status;
        if (stat(path.text, &status) < 0)
            return failed(path.text, error);
        if ((uint64_t)status.st_size != chain->links[i].size_bytes)
            return damaged(path.text, "its size is wrong", error);
    }
    return PART_GOOD;
}

/* ---- Writing */

struct writer {
    struct atomic_file *file;
    struct row_link link;
    struct block_head head;       /* of the block that is being gathered */
    uint64_t updates[MAX_TABLES]; /* that the file has for each */
    uint64_t records[2 * MAX_RECORDS_BYTES / sizeof(uint64_t)];
};

static int put(struct writer *writer, const void *bytes, size_t size, struct error *error)
{
    writer->link.size_bytes += size;
    return atomic_file_write(writer->file, bytes, size, error);
}

static int flush(struct writer *writer, struct error *error)
{
    struct block_head *head = &writer->head;
    if (head->count == 0 && head->updates <= writer->updates[head->table])
        return 0;
    writer->updates[head->table] = max_u64(writer->updates[head->table], head->updates);
    head->checksum = checksum(head, writer->records, writer->link.id, writer->link.size_bytes);
    if (put(writer, head, sizeof *head, error) < 0)
        return -1;
    return put(writer, writer->records, head->count * record_bytes(head->floats), error);
}

/* Where few rows have changed, a cut's blocks are small, so those of a kind are joined. */
static int write_blocks(struct writer *writer, struct cuts *cuts, struct error *error)
{
    struct block_head *head = &writer->head;
    for (;;) {
        size_t used = head->count * record_bytes(head->floats);
        struct row_block block = {.records = (uint8_t *)writer->records + used};
        int result = cuts_next(cuts, &block, MAX_RECORDS_BYTES, error);
        if (result <= 0)
            return result < 0 ? -1 : flush(writer, error);
        size_t size = block.count * record_bytes(block.floats);
        if (block.table != head->table || block.updates != head->updates ||
            (size > 0 && block.floats != head->floats) || used + size > MAX_RECORDS_BYTES) {
            if (flush(writer, error) < 0)
                return -1;
            memmove(writer->records, block.records, size);
            *head =
                (struct block_head){block.table, .floats = block.floats, .updates = block.updates};
        }
        head->count += block.count;
    }
}

static int write_file(const char *path, struct cuts *cuts, struct row_link *link,
                      struct error *error)
{
    struct writer *writer = calloc(1, sizeof *writer);
    if (!writer)
        return error_set(error, "psd is out of memory");
    writer->link = *link;
    writer->file = atomic_file_open(path, error);
    struct file_head head = file_head(link->id);
    int result = -1;
    if (writer->file && put(writer, &head, sizeof head, error) == 0 &&
        write_blocks(writer, cuts, error) == 0)
        result = atomic_file_commit(writer->file, error);
    else
        atomic_file_discard(writer->file);
    *link = writer->link;
    free(writer);
    return result;
}

static uint64_t new_id(void)
{
    uint64_t state = 0;
    if (getrandom(&state, sizeof state, GRND_NONBLOCK) < 0)
        state = monotonic_ns();
    return random_next(&state) | 1;
}

static bool is_named_by_part(const char *folder, struct part part, uint64_t id)
{
    struct part_file file;
    struct error ignored;
    enum part_state state = part_open(&file, part_path(folder, part).text, part, &ignored);
    if (state != PART_GOOD)
        return state == PART_UNREADABLE;
    bool named = file.chain.count > 0 && file.chain.links[file.chain.count - 1].id == id;
    part_close(&file);
    return named;
}

int checkpoint_write_rows(const char *folder, const struct tensors *tensors, struct row_save *rows,
                          struct error *error)
{
    struct row_chain *chain = &rows->chain;
    if (check_sizes(folder, tensors->part, chain, error) != PART_GOOD) {
        chain->count = 0;
        return error_set(error, "%s; the next checkpoint will have all rows anew", error->text);
    }
    struct row_link link = {.step = tensors->part.point.step, .id = new_id()};
    struct part_path path = row_file_path(folder, tensors->part, link);
    if (write_file(path.text, &rows->cuts, &link, error) == 0) {
        chain->links[chain->count++] = link;
        if (checkpoint_write(folder, tensors, chain, error) == 0)
            return 0;
    }
    /* A part can fail after it has replaced an earlier one of its step. */
    if (!is_named_by_part(folder, tensors->part, link.id))
        unlink(path.text);
    return -1;
}

/* ---- Reading */

static enum part_state begin_reading(const char *folder, struct row_reading *reading,
                                     struct error *error)
{
    struct part_path path = part_path(folder, reading->part);
    struct part_file file;
    enum part_state state = part_open(&file, path.text, reading->part, error);
    if (state != PART_GOOD)
        return state;
    reading->chain = file.chain;
    state = check_sizes(folder, reading->part, &reading->chain, error);
    if (state == PART_GOOD && spec_unpack(&reading->job, file.job, file.job_size, error) < 0) {
        error_prepend(error, "cannot read %s", path.text);
        state = PART_UNREADABLE;
    }
    part_close(&file);
    return state;
}

enum part_state file_read_at(int fd, const char *path, void *to, size_t size, uint64_t offset,
                             struct error *error)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (uint8_t *)to + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return damaged(path, "it ends too soon", error);
        if (got < 0 && errno != EINTR)
            return failed(path, error);
        done += got > 0 ? (size_t)got : 0;
    }
    return PART_GOOD;
}

static enum part_state read_file_head(int fd, const char *path, struct row_reading *reading,
                                      struct error *error)
{
    struct file_head head, expected = file_head(reading->chain.links[reading->link].id);
    enum part_state state = file_read_at(fd, path, &head, sizeof head, 0, error);
    if (state != PART_GOOD)
        return state;
    if (memcmp(&head, &expected, sizeof head) != 0)
        return damaged(path, "its header is wrong", error);
    reading->offset = sizeof head;
    return PART_GOOD;
}

static enum part_state read_block(int fd, const char *path, struct row_reading *reading,
                                  struct error *error)
{
    struct block_head head;
    enum part_state state = file_read_at(fd, path, &head, sizeof head, reading->offset, error);
    if (state != PART_GOOD)
        return state;
    struct row_block block = {head.table, head.count, head.floats, head.updates, reading->room};
    if (!row_block_fits(reading->job.spec, &block))
        return damaged(path, "a block does not fit its job", error);
    size_t size = head.count * record_bytes(head.floats);
    state = file_read_at(fd, path, block.records, size, reading->offset + sizeof head, error);
    if (state != PART_GOOD)
        return state;
    uint64_t id = reading->chain.links[reading->link].id;
    if (head.checksum != checksum(&head, block.records, id, reading->offset))
        return damaged(path, "a checksum is wrong", error);
    reading->offset += sizeof head + size;
    reading->block = block;
    row_reading_sift(reading);
    return PART_GOOD;
}

/* It holds no descriptor between two blocks, so a reading can be dropped on any thread. */
static enum part_state read_once(const char *folder, struct row_reading *reading,
                                 struct error *error)
{
    struct row_link link = reading->chain.links[reading->link];
    struct part_path path = row_file_path(folder, reading->part, link);
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return failed(path.text, error);
    enum part_state state =
        (reading->offset ? read_block : read_file_head)(fd, path.text, reading, error);
    close(fd);
    if (state == PART_GOOD && reading->offset >= link.size_bytes) {
        reading->link++;
        reading->offset = 0;
    }
    return state;
}

enum part_state row_file_read(const char *folder, struct row_reading *reading, struct error *error)
{
    reading->block = (struct row_block){.records = reading->room};
    enum part_state state = reading->job.spec ? PART_GOOD : begin_reading(folder, reading, error);
    if (state == PART_GOOD && !row_reading_is_over(reading)) {
        int tries = 0;
        do
            state = read_once(folder, reading, error);
        while (part_should_repeat(state, &tries));
    }
    if (state == PART_UNREADABLE)
        error_format(error, "%s; " UNREADABLE_ADVICE, error->text);
    return state;
}

enum part_state checkpoint_read_rows(const char *folder, struct part part,
                                     const struct row_load *rows, struct error *error)
{
    struct row_reading *reading = row_reading_create(part, rows->step, false);
    if (!reading) {
        error_format(error, "psd is out of memory");
        return PART_UNREADABLE;
    }
    enum part_state state = PART_GOOD;
    while (state == PART_GOOD && !row_reading_is_over(reading)) {
        state = row_file_read(folder, reading, error);
        if (state == PART_GOOD &&
            rows_shelve(rows->shelves, reading->job.spec, part.count, &reading->block, error) < 0) {
            error_prepend(error, "cannot load the rows of %s", part_path(folder, part).text);
            state = PART_UNREADABLE;
        }
    }
    row_reading_destroy(reading);
    return state;
}
