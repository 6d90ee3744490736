#include "trainer/backend/host.h"

#include "proto/base/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

int host_count_devices(UNUSED struct error *error)
{
    return INT_MAX;
}

bool host_reach(struct device *device, struct device *peer)
{
    return device->backend == peer->backend;
}

/* The kernel's estimate, which counts the page cache as free, or what a container has left. */
size_t host_available_bytes(struct device *device)
{
    static const char key[] = "MemAvailable:";
    size_t bytes = device->memory_bytes;
    FILE *file = fopen("/proc/meminfo", "re");
    for (char line[128]; file && fgets(line, sizeof(line), file);) {
        if (strncmp(line, key, strlen(key)) == 0)
            bytes = strtoull(line + strlen(key), NULL, 10) * 1024;
    }
    if (file)
        (void)fclose(file);
    return min_u64(bytes, cgroup_free_bytes());
}

void *host_allocate(UNUSED struct device *device, size_t bytes, struct error *error)
{
    bool huge = bytes >= HUGE_PAGE_BYTES;
    void *memory = NULL;
    if (posix_memalign(&memory, huge ? HUGE_PAGE_BYTES : 256, max_u64(bytes, 1)) != 0) {
        error_format(error, "out of memory: %zu MiB were needed; try a smaller --batch-size",
                     (size_t)divide_up(bytes, 1 << 20));
        return NULL;
    }
    if (huge)
        (void)madvise(memory, bytes - bytes % HUGE_PAGE_BYTES, MADV_HUGEPAGE);
    return memory;
}

void host_free(UNUSED struct device *device, void *memory)
{
    free(memory);
}

int host_pin(UNUSED struct device *device, UNUSED void *memory, UNUSED size_t bytes,
             UNUSED struct error *error)
{
    return 0;
}

void host_unpin(UNUSED struct device *device, UNUSED void *memory)
{
}

void *host_zeroed(size_t bytes, struct error *error)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        error_format(error, "out of memory");
    return memory;
}
