#include "proto/base/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/descriptors.h"

#define SMALLEST_HOLE_BYTES (1 << 20)

struct atomic_file {
    FILE *stream;
    char path[PATH_MAX];
    char temporary[PATH_MAX + 16]; /* empty when writing directly */
    char buffer[1 << 18];
};

static int fail(const char *path, int code, struct error *error)
{
    const char *advice = "";
    if (code == ENOSPC || code == EDQUOT)
        advice = "; free some space or choose another place";
    else if (code == ENOENT)
        advice = "; create its folder first";
    return error_set(error, "cannot write %s: %s%s", path, strerror(code), advice);
}

static int open_temporary(struct atomic_file *file, mode_t mode)
{
    uint64_t state = monotonic_ns() ^ ((uint64_t)getpid() << 32);
    int fd;
    do {
        snprintf(file->temporary, sizeof file->temporary, "%s.%08x" ATOMIC_FILE_SUFFIX, file->path,
                 (unsigned)random_next(&state));
        fd = open(file->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    } while (fd < 0 && errno == EEXIST);
    if (fd < 0)
        file->temporary[0] = '\0';
    return fd;
}

static int open_target(struct atomic_file *file, const char *path)
{
    struct stat old;
    if (snprintf(file->path, sizeof file->path, "%s", path) >= (int)sizeof file->path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    if (stat(path, &old) < 0)
        return open_temporary(file, 0666);
    /* Replacing the file that output is redirected to would lose that output. */
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        struct stat own;
        if (fstat(fd, &own) == 0 && own.st_dev == old.st_dev && own.st_ino == old.st_ino)
            return fcntl(fd, F_DUPFD_CLOEXEC, 0);
    }
    if (!S_ISREG(old.st_mode))
        return open(path, O_WRONLY | O_CLOEXEC);
    if (!realpath(path, file->path))
        return -1;
    return open_temporary(file, old.st_mode & 0777);
}

struct atomic_file *atomic_file_open(const char *path, struct error *error)
{
    reserve_standard_descriptors();
    struct atomic_file *file = calloc(1, sizeof *file);
    int fd = file ? open_target(file, path) : -1;
    if (fd >= 0)
        file->stream = fdopen(fd, "w");
    if (fd < 0 || !file->stream) {
        int code = errno;
        fail(path, code, error);
        if (fd >= 0)
            close(fd);
        atomic_file_discard(file);
        errno = code;
        return NULL;
    }
    setvbuf(file->stream, file->buffer, _IOFBF, sizeof file->buffer);
    return file;
}

int atomic_file_check(const char *path, struct error *error)
{
    struct stat status;
    if (stat(path, &status) == 0 && S_ISFIFO(status.st_mode))
        return 0;
    struct atomic_file *file = atomic_file_open(path, error);
    int result = file ? 0 : -1;
    atomic_file_discard(file);
    return result;
}

const char *atomic_file_path(const struct atomic_file *file)
{
    return file->path;
}

int atomic_file_write(struct atomic_file *file, const void *data, size_t size, struct error *error)
{
    /* Zeros, as a new job's optimizer state is, become a hole. */
    bool hole = size >= SMALLEST_HOLE_BYTES && file->temporary[0] && !*(const char *)data &&
                memcmp(data, (const char *)data + 1, size - 1) == 0;
    if (hole && fseeko(file->stream, (off_t)size - 1, SEEK_CUR) < 0)
        return fail(file->path, errno, error);
    size = hole ? 1 : size;
    if (size > 0 && fwrite(data, 1, size, file->stream) != size)
        return fail(file->path, errno, error);
    return 0;
}

int sync_folder(const char *path)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0)
        return errno == EACCES ? 0 : -1; /* a folder may be writable and not readable */
    int code = fsync(fd) < 0 ? errno : 0;
    close(fd);
    errno = code;
    return code == 0 || code == EINVAL ? 0 : -1; /* some file systems cannot sync a folder */
}

static int make_folder(const char *path)
{
    struct stat status;
    if (mkdir(path, 0777) == 0) {
        char parent[PATH_MAX + 4];
        snprintf(parent, sizeof parent, "%s/..", path);
        return sync_folder(parent);
    }
    int code = errno;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return 0;
    errno = code == EEXIST ? ENOTDIR : code;
    return -1;
}

int make_folders(const char *path, struct error *error)
{
    size_t end = strspn(path, "/");
    do {
        char prefix[PATH_MAX + 1];
        end += strcspn(path + end, "/");
        snprintf(prefix, sizeof prefix, "%.*s", (int)end, path);
        if (make_folder(prefix) < 0)
            return error_set(error, "cannot make the folder %s: %s", prefix, strerror(errno));
        end += strspn(path + end, "/");
    } while (path[end]);
    return 0;
}

static int finish(struct atomic_file *file)
{
    bool direct = !file->temporary[0];
    if (fflush(file->stream) != 0 || (!direct && fsync(fileno(file->stream)) < 0))
        return -1;
    FILE *stream = file->stream;
    file->stream = NULL;
    if (fclose(stream) != 0)
        return -1;
    if (direct)
        return 0;
    if (rename(file->temporary, file->path) < 0)
        return -1;
    int result = sync_folder(dirname(file->temporary));
    file->temporary[0] = '\0';
    return result;
}

int atomic_file_commit(struct atomic_file *file, struct error *error)
{
    int result = finish(file) < 0 ? fail(file->path, errno, error) : 0;
    atomic_file_discard(file);
    return result;
}

void atomic_file_discard(struct atomic_file *file)
{
    if (!file)
        return;
    if (file->stream)
        fclose(file->stream);
    if (file->temporary[0])
        unlink(file->temporary);
    free(file);
}

int atomic_file_save(const char *path, const void *data, size_t size, struct error *error)
{
    struct atomic_file *file = atomic_file_open(path, error);
    if (!file || atomic_file_write(file, data, size, error) < 0) {
        atomic_file_discard(file);
        return -1;
    }
    return atomic_file_commit(file, error);
}
