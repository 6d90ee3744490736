#include "psd/machine.h"

#include <sys/resource.h>
#include <uv.h>

#include "proto/base/cgroup.h"
#include "proto/base/util.h"

uint64_t machine_memory_bytes(void)
{
    return min_u64(uv_get_total_memory(), cgroup_memory_bytes());
}

void machine_raise_file_limit(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}
