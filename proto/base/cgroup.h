/* The limits that this process's control groups set, as in a container, a systemd unit or a Slurm
 * job. Both versions of cgroups are read, and the limit of any enclosing group applies too. Each
 * function returns UINT64_MAX where there is no limit. */
#pragma once

#include <stdint.h>

uint64_t cgroup_memory_bytes(void);

/* What is left of that. The page cache counts as free. */
uint64_t cgroup_free_bytes(void);

/* The quota of processor time, in cores, rounded up. */
uint64_t cgroup_cores(void);
