#include "proto/base/cores.h"

#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/base/util.h"

/* The cores' worth of time that a container is allowed, or 0 if there is no such limit. */
static int cgroup_cores(void)
{
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    char line[64] = "";
    bool read = fgets(line, sizeof line, file) != NULL;
    fclose(file);
    char *end;
    uint64_t quota_us = strtoull(line, &end, 10);
    uint64_t period_us = strtoull(end, NULL, 10);
    return read && period_us ? (int)min_u64(divide_up(quota_us, period_us), CPU_SETSIZE) : 0;
}

int usable_cores(void)
{
    cpu_set_t set;
    int cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
    int allowed = cgroup_cores();
    return allowed && allowed < cores ? allowed : cores;
}
