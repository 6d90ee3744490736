/* Preloaded into psd, this makes a tmpfs behave like a disk that is going bad.
 *
 * The file that FAULTY_DISK_SCRIPT names holds the fate of the coming reads of checkpoint files,
 * the next one last. Each read takes its byte away, and fails if that was an 'x'. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* Without it a write is over before a signal can hit it. */
#define SYNC_US 3000

static bool is_checkpoint(int fd)
{
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, ".safetensors");
}

static bool is_doomed(void)
{
    const char *path = getenv("FAULTY_DISK_SCRIPT");
    int script = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (script < 0)
        return false;
    char fate = 0;
    off_t last = lseek(script, -1, SEEK_END);
    bool taken = last >= 0 && read(script, &fate, 1) == 1 && ftruncate(script, last) == 0;
    close(script);
    return taken && fate == 'x';
}

/* With 64-bit offsets, glibc's header gives it the name that psd calls too. */
EXPORTED ssize_t pread(int fd, void *buf, size_t nbytes, off_t offset)
{
    if (is_checkpoint(fd) && is_doomed()) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_pread64, fd, buf, nbytes, offset);
}

EXPORTED int fsync(int fd)
{
    usleep(SYNC_US);
    return (int)syscall(SYS_fsync, fd);
}
