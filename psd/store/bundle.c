#include "psd/store/bundle.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "proto/job_name.h"
#include "psd/store/row_file.h"

#define LINK_NUMBERS (sizeof(struct row_link) / sizeof(uint64_t))

Pb__Deposit *bundle_message(const struct bundle *bundle, const char *name, struct bundle_room *room)
{
    room->deposit = (Pb__Deposit)PB__DEPOSIT__INIT;
    room->part = part_message(bundle->part, &room->point);
    memcpy(room->links, bundle->chain.links, sizeof room->links);
    room->deposit.job = (char *)name;
    room->deposit.part = &room->part;
    room->deposit.checksum = bundle->checksum;
    room->deposit.size_bytes = bundle->size_bytes;
    room->deposit.row_files = room->links;
    room->deposit.n_row_files = LINK_NUMBERS * bundle->chain.count;
    return &room->deposit;
}

int bundle_from(struct bundle *bundle, const Pb__Deposit *deposit, struct error *error)
{
    *bundle = (struct bundle){part_from(deposit->part), deposit->checksum, deposit->size_bytes,
                              .chain.count = (uint32_t)(deposit->n_row_files / LINK_NUMBERS)};
    bool sound = bundle->part.point.job && bundle->size_bytes > 0 &&
                 bundle->chain.count <= MAX_ROW_FILES && deposit->n_row_files % LINK_NUMBERS == 0;
    for (uint32_t i = 0; sound && i < bundle->chain.count; i++) {
        struct row_link *link = &bundle->chain.links[i];
        memcpy(link, deposit->row_files + LINK_NUMBERS * i, sizeof *link);
        sound = link->step < MAX_COUNTER && link->id && link->size_bytes > 0;
    }
    return sound ? job_name_check(deposit->job, error)
                 : error_set(error, "the Deposit makes no sense");
}

uint64_t bundle_file_bytes(const struct bundle *bundle, uint32_t file)
{
    return file < bundle->chain.count ? bundle->chain.links[file].size_bytes : bundle->size_bytes;
}

static struct part_path file_path(const struct bundle *bundle, const char *folder, uint32_t file)
{
    return file < bundle->chain.count
               ? row_file_path(folder, bundle->part, bundle->chain.links[file])
               : part_path(folder, bundle->part);
}

/* 0 if that cannot be told. */
static uint64_t size_of(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? (uint64_t)status.st_size : 0;
}

static uint64_t block_checksum(const struct block *block)
{
    return XXH3_64bits_withSeed(block->bytes, block->size, block->offset);
}

/* ---- Out of a folder */

/* On success the caller closes `file`. */
static int open_bundle(struct bundle *bundle, struct part_file *file, const char *folder,
                       struct part part, struct error *error)
{
    struct part_path path = part_path(folder, part);
    if (part_open(file, path.text, part_at(part.point, part.index, part.count), error) != PART_GOOD)
        return -1;
    *bundle = (struct bundle){file->part, file->checksum, size_of(path.text), file->chain};
    return 0;
}

int bundle_describe(struct bundle *bundle, const char *folder, struct part part,
                    struct error *error)
{
    struct part_file file;
    if (open_bundle(bundle, &file, folder, part, error) < 0)
        return -1;
    part_close(&file);
    return 0;
}

int bundle_read(const struct bundle *bundle, const char *folder, uint32_t file, struct block *block,
                struct error *error)
{
    struct part_path path = file_path(bundle, folder, file);
    block->size = min_u64(bundle_file_bytes(bundle, file) - block->offset, sizeof block->bytes);
    int fd = open(path.text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_set(error, "cannot read %s: %s", path.text, strerror(errno));
    enum part_state state =
        file_read_at(fd, path.text, block->bytes, block->size, block->offset, error);
    close(fd);
    if (state != PART_GOOD)
        return -1;
    block->zeros = !block->bytes[0] && memcmp(block->bytes, block->bytes + 1, block->size - 1) == 0;
    block->checksum = block_checksum(block);
    return 0;
}

/* ---- Into a folder */

/* One name can stand for several files in turn: of other uploads, chains or marks. */
static bool open_stored(struct intake *intake)
{
    const struct bundle *wanted = &intake->bundle;
    struct bundle found;
    struct error ignored; /* it is replaced */
    if (open_bundle(&found, &intake->stored, intake->folder.path, wanted->part, &ignored) < 0)
        return false;
    if (found.checksum == wanted->checksum && found.size_bytes == wanted->size_bytes &&
        found.part.last == wanted->part.last && found.part.ended == wanted->part.ended &&
        found.part.initial == wanted->part.initial)
        return true;
    part_close(&intake->stored);
    return false;
}

/* A row file that no part here names may be deleted at any time. So all are looked for again once
 * the part is there, and when no deletion is under way that has not seen it. */
static uint32_t find_lack(struct intake *intake)
{
    const struct bundle *bundle = &intake->bundle;
    bool stored = open_stored(intake);
    if (stored) {
        pthread_rwlock_wrlock(intake->sweeping);
        pthread_rwlock_unlock(intake->sweeping);
    }
    for (uint32_t file = 0; file < bundle->chain.count; file++) {
        if (size_of(file_path(bundle, intake->folder.path, file).text) !=
            bundle_file_bytes(bundle, file)) {
            part_close(&intake->stored);
            return file;
        }
    }
    return stored ? NO_FILE : bundle->chain.count;
}

/* `written` has just been given its name, or is NO_FILE. */
static int go_on(struct intake *intake, uint32_t written, struct error *error)
{
    const struct bundle *bundle = &intake->bundle;
    const char *folder = intake->folder.path;
    intake->wanted = find_lack(intake);
    intake->offset = 0;
    if (intake->wanted == NO_FILE && written != NO_FILE && bundle->chain.count > 0)
        checkpoint_tidy(folder, bundle->part);
    if (intake->wanted == NO_FILE)
        return 0;
    struct part_path path = file_path(bundle, folder, intake->wanted);
    if (intake->wanted == written) {
        unlink(path.text);
        return error_set(error, "%s is not the file that was offered", path.text);
    }
    if (intake->rounds++ > 2 * bundle->chain.count)
        return error_set(error, "something keeps deleting files in %s", folder);
    if (written == NO_FILE)
        checkpoint_clear(folder, bundle->part);
    intake->file = atomic_file_open(path.text, error);
    return intake->file ? 0 : -1;
}

int intake_begin(struct intake *intake, struct error *error)
{
    uint64_t job = intake->bundle.part.point.job;
    intake->folder = place_folder(intake->place, intake->name, job);
    bool first = access(intake->folder.path, F_OK) < 0;
    if (place_hold(intake->place, &intake->hold, intake->name, job, first ? &intake->pruned : NULL,
                   error) < 0)
        return -1;
    return go_on(intake, NO_FILE, error);
}

int intake_write(struct intake *intake, struct block *block, struct error *error)
{
    uint64_t size_bytes = bundle_file_bytes(&intake->bundle, intake->wanted);
    block->offset = intake->offset;
    if (!intake->file || block->size != min_u64(size_bytes - block->offset, sizeof block->bytes))
        return error_set(error, "a block does not fit its file");
    if (block->zeros)
        memset(block->bytes, 0, block->size);
    if (block->checksum != block_checksum(block))
        return error_set(error, "a block was damaged on its way");
    if (atomic_file_write(intake->file, block->bytes, block->size, error) < 0)
        return -1;
    intake->offset += block->size;
    if (intake->offset < size_bytes)
        return 0;
    int result = atomic_file_commit(intake->file, error);
    intake->file = NULL;
    return result < 0 ? -1 : go_on(intake, intake->wanted, error);
}

void intake_end(struct intake *intake)
{
    atomic_file_discard(intake->file);
    part_close(&intake->stored);
    place_release(intake->place, &intake->hold, false);
}
