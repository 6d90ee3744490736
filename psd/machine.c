#include "psd/machine.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <uv.h>

#include "proto/base/util.h"

/* A missing file, and "max", are no limit. */
static uint64_t read_limit(const char *root, const char *group, const char *name)
{
    char path[PATH_MAX], text[32] = "";
    FILE *file = NULL;
    if (snprintf(path, sizeof path, "%s%s/%s", root, group, name) < (int)sizeof path)
        file = fopen(path, "re");
    if (!file)
        return UINT64_MAX;
    uint64_t limit = fgets(text, sizeof text, file) ? strtoull(text, NULL, 10) : 0;
    fclose(file);
    return limit ? limit : UINT64_MAX;
}

/* The limit of any enclosing group applies too. Cuts `group` short. */
static uint64_t lowest_limit(const char *root, char *group, const char *name)
{
    uint64_t lowest = read_limit(root, group, name);
    for (char *slash = NULL; (slash = strrchr(group, '/'));) {
        *slash = '\0';
        lowest = min_u64(lowest, read_limit(root, group, name));
    }
    return lowest;
}

uint64_t machine_memory_bytes(void)
{
    uint64_t bytes = uv_get_total_memory();
    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX];
    while (groups && fgets(line, sizeof line, groups)) {
        line[strcspn(line, "\n")] = '\0';
        char *version1 = strstr(line, ":memory:");
        if (strncmp(line, "0::", 3) == 0)
            bytes = min_u64(bytes, lowest_limit("/sys/fs/cgroup", line + 3, "memory.max"));
        else if (version1)
            bytes = min_u64(bytes, lowest_limit("/sys/fs/cgroup/memory", version1 + 8,
                                                "memory.limit_in_bytes"));
    }
    if (groups)
        fclose(groups);
    return bytes;
}

void machine_raise_file_limit(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}
