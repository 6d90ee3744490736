#include "proto/base/cgroup.h"

#include <ctype.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/base/util.h"

#define NO_LIMIT UINT64_MAX

struct group {
    char folder[PATH_MAX];
    bool version1;
};

static FILE *open_file(const struct group *group, const char *name)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/%s", group->folder, name);
    return fopen(path, "re");
}

/* The first or second number of a file. 0 for a missing file, "max" or -1. */
static uint64_t read_number(const struct group *group, const char *name, bool second)
{
    char text[64] = "", *end = NULL;
    FILE *file = open_file(group, name);
    if (!file)
        return 0;
    bool numeric = fgets(text, sizeof text, file) && isdigit((unsigned char)*text);
    fclose(file);
    uint64_t first = strtoull(text, &end, 10);
    return !numeric ? 0 : second ? strtoull(end, NULL, 10) : first;
}

static uint64_t memory_limit(const struct group *group)
{
    uint64_t bytes =
        read_number(group, group->version1 ? "memory.limit_in_bytes" : "memory.max", false);
    return bytes ? bytes : NO_LIMIT;
}

static uint64_t cached_bytes(const struct group *group)
{
    static const char *const keys[][2] = {{"active_file ", "inactive_file "},
                                          {"total_active_file ", "total_inactive_file "}};
    uint64_t bytes = 0;
    FILE *file = open_file(group, "memory.stat");
    for (char line[128]; file && fgets(line, sizeof line, file);) {
        for (size_t i = 0; i < COUNT_OF(*keys); i++) {
            const char *key = keys[group->version1][i];
            if (strncmp(line, key, strlen(key)) == 0)
                bytes += strtoull(line + strlen(key), NULL, 10);
        }
    }
    if (file)
        fclose(file);
    return bytes;
}

static uint64_t free_memory(const struct group *group)
{
    uint64_t limit = memory_limit(group);
    if (limit == NO_LIMIT)
        return NO_LIMIT;
    uint64_t used =
        read_number(group, group->version1 ? "memory.usage_in_bytes" : "memory.current", false);
    used -= min_u64(used, cached_bytes(group));
    return limit - min_u64(limit, used);
}

static uint64_t quota_cores(const struct group *group)
{
    bool old = group->version1;
    uint64_t quota_us = read_number(group, old ? "cpu.cfs_quota_us" : "cpu.max", false);
    uint64_t period_us = read_number(group, old ? "cpu.cfs_period_us" : "cpu.max", !old);
    return quota_us && period_us ? divide_up(quota_us, period_us) : NO_LIMIT;
}

/* `line` is ID:CONTROLLERS:PATH, with no controller for version 2. Returns the length of the
 * mount point in `group->folder`, or 0 if the line is about other controllers. */
static size_t find_group(char *line, const char *controller, struct group *group)
{
    line[strcspn(line, "\n")] = '\0';
    strsep(&line, ":");
    char *names = strsep(&line, ":");
    if (!line)
        return 0;
    group->version1 = *names != '\0';
    bool wanted = !group->version1;
    for (const char *name = NULL; !wanted && (name = strsep(&names, ","));)
        wanted = strcmp(name, controller) == 0;
    int length = snprintf(group->folder, sizeof group->folder, "/sys/fs/cgroup/%s%s",
                          group->version1 ? controller : "", line);
    return wanted && length < (int)sizeof group->folder ? (size_t)length - strlen(line) : 0;
}

/* A container may see its own group at the mount point, and none of the folders of its path. */
static uint64_t lowest(const char *controller, uint64_t (*measure)(const struct group *))
{
    uint64_t result = NO_LIMIT;
    FILE *file = fopen("/proc/self/cgroup", "re");
    for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        struct group group;
        size_t top = find_group(line, controller, &group);
        for (char *end = top ? strchr(group.folder, '\0') : NULL; end;
             end = strrchr(group.folder + top, '/')) {
            *end = '\0';
            result = min_u64(result, measure(&group));
        }
    }
    if (file)
        fclose(file);
    return result;
}

uint64_t cgroup_memory_bytes(void)
{
    return lowest("memory", memory_limit);
}

uint64_t cgroup_free_bytes(void)
{
    return lowest("memory", free_memory);
}

uint64_t cgroup_cores(void)
{
    return lowest("cpu", quota_cores);
}
