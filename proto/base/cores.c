#include "proto/base/cores.h"

#include <sched.h>

#include "proto/base/cgroup.h"
#include "proto/base/util.h"

int usable_cores(void)
{
    cpu_set_t set;
    int cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
    return (int)min_u64((uint64_t)cores, cgroup_cores());
}
