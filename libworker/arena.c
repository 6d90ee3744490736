#include "libworker/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "proto/base/descriptors.h"
#include "proto/base/util.h"
#include "proto/bounds.h"
#include "proto/layout.h"

#define HUGE_PAGE_BYTES (2 * MIB)

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

static int create_file(size_t size_bytes)
{
    struct rlimit limit; /* a file beyond it would cost the host program a SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur)
        return -1;
    reserve_standard_descriptors();
    int fd = memfd_create("libworker", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && (ftruncate(fd, (off_t)size_bytes) < 0 ||
                    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) < 0)) {
        close(fd);
        return -1;
    }
    return fd;
}

/* A huge page of a file must lie at a multiple of its size in memory too. This is only a hint. */
static void *aligned_address(size_t size_bytes)
{
    size_t room = size_bytes + HUGE_PAGE_BYTES;
    char *free_range = mmap(NULL, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (free_range == MAP_FAILED)
        return NULL;
    munmap(free_range, room);
    return free_range + -(uintptr_t)free_range % HUGE_PAGE_BYTES;
}

int arenas_create(struct arenas *arenas, size_t size_bytes, bool shareable, struct error *error)
{
    int fd = shareable ? create_file(2 * size_bytes) : -1;
    char *pages = mmap(aligned_address(2 * size_bytes), 2 * size_bytes, PROT_READ | PROT_WRITE,
                       fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    if (pages == MAP_FAILED) {
        error_format(error, "cannot map %zu MiB for values and gradients: %s", size_bytes >> 19,
                     strerror(errno));
        if (fd >= 0)
            close(fd);
        return -1;
    }
    madvise(pages, 2 * size_bytes, MADV_HUGEPAGE); /* only a wish */
    *arenas = (struct arenas){(float *)pages, (float *)(pages + size_bytes), size_bytes, fd, NULL};
    return 0;
}

/* Most systems give a memfd no huge pages when they are touched, but make them on request, of
 * ranges that are not empty. */
void arenas_make_huge(const struct arenas *arenas, float *first, size_t count)
{
    char *end = (char *)(first + count);
    for (char *page = (char *)first + -(uintptr_t)first % HUGE_PAGE_BYTES;
         arenas->fd >= 0 && end - page >= (ptrdiff_t)HUGE_PAGE_BYTES; page += HUGE_PAGE_BYTES) {
        *page = 0;
        if (madvise(page, HUGE_PAGE_BYTES, MADV_COLLAPSE) < 0 && errno != EAGAIN)
            return;
    }
}

/* Other threads see the old pages or the new, and never a hole. */
static bool move_pages(void *from, void *to, size_t size_bytes)
{
    return mremap(from, size_bytes, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

int arenas_renew(struct arenas *arenas, struct error *error)
{
    if (arenas->fd < 0 || arenas->next_gradients)
        return 0;
    struct arenas fresh;
    size_t size = arenas->size_bytes;
    if (arenas_create(&fresh, size, true, error) < 0)
        return -1;
    memcpy(fresh.values, arenas->values, size - REACH_BYTES);
    atomic_thread_fence(memory_order_seq_cst); /* the reach is to cover all that was copied */
    const struct reach *reach = reach_of(arenas->values, size);
    *reach_of(fresh.values, size) = (struct reach){reach->horizon, reach->position};
    void *view = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, arenas->fd, (off_t)size);
    bool detached = view != MAP_FAILED && move_pages(view, arenas->gradients, size);
    if (!detached || !move_pages(fresh.values, arenas->values, size)) {
        error_format(error, "cannot move values and gradients to new pages: %s", strerror(errno));
        if (!detached && view != MAP_FAILED)
            munmap(view, size);
        arenas_free(&fresh);
        return -1;
    }
    close(arenas->fd);
    arenas->fd = fresh.fd;
    arenas->next_gradients = fresh.gradients;
    return 0;
}

bool arenas_settle(struct arenas *arenas)
{
    if (!arenas->next_gradients)
        return true;
    memcpy(arenas->next_gradients, arenas->gradients, arenas->size_bytes);
    if (!move_pages(arenas->next_gradients, arenas->gradients, arenas->size_bytes))
        return false;
    arenas->next_gradients = NULL;
    return true;
}

void arenas_disown(const struct arenas *arenas)
{
    if (!arenas->values || arenas->fd < 0)
        return;
    size_t shared_bytes = (arenas->next_gradients ? 1 : 2) * arenas->size_bytes;
    if (mmap(arenas->values, shared_bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, arenas->fd, 0) == MAP_FAILED)
        mprotect(arenas->values, shared_bytes, PROT_READ);
    close(arenas->fd);
}

void arenas_free(struct arenas *arenas)
{
    if (!arenas->values)
        return;
    munmap(arenas->values, 2 * arenas->size_bytes);
    if (arenas->next_gradients)
        munmap(arenas->next_gradients, arenas->size_bytes);
    if (arenas->fd >= 0)
        close(arenas->fd);
    *arenas = (struct arenas){0};
}
