#include "psd/psrun/seat.h"

#include <glob.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/base/cores.h"

#define MAX_GPUS 256

void seat_unbind(void)
{
    const char *mapping = getenv("OMPI_MCA_rmaps_base_mapping_policy");
    bool asked = getenv("OMPI_MCA_hwloc_base_binding_policy") || getenv("OMPI_MCA_orte_rankfile") ||
                 getenv("OMPI_MCA_hwloc_base_cpu_list") || getenv("OMPI_MCA_hwloc_base_cpu_set") ||
                 getenv("OMPI_MCA_rmaps_base_cpus_per_rank") ||
                 (mapping && strcasestr(mapping, "pe="));
    cpu_set_t set;
    if (getenv("OMPI_MCA_orte_bound_at_launch") && !asked &&
        sched_getaffinity(getppid(), sizeof set, &set) == 0)
        sched_setaffinity(0, sizeof set, &set);
}

static int mark_of(const void *bytes, size_t size)
{
    uint64_t state = 0;
    for (size_t i = 0; i < size; i++)
        state = random_next(&state) ^ ((const uint8_t *)bytes)[i];
    return (int)(random_next(&state) & INT_MAX);
}

int seat_cpu_mark(void)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    sched_getaffinity(0, sizeof set, &set);
    return mark_of(&set, sizeof set);
}

int seat_gpu_mark(const struct place *place)
{
    /* Tasks with GPUs of their own may each see them as numbers 0 and up. */
    if (getenv("SLURM_GPUS_PER_TASK") || getenv("SLURM_GPU_BIND"))
        return -1 - place->task;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible ? mark_of(visible, strlen(visible)) : 0;
}

static void set_number(const char *variable, int number, bool overwrite)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    setenv(variable, text, overwrite);
}

/* "0,1,2" for the GPUs of this host, unless CUDA_VISIBLE_DEVICES has a list. */
static void list_gpus(char *list, size_t size)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    snprintf(list, size, "%s", visible ? visible : "");
    glob_t devices;
    if (visible || glob("/dev/nvidia[0-9]*", 0, NULL, &devices) != 0)
        return;
    for (size_t i = 0, used = 0; i < devices.gl_pathc && used < size; i++)
        used += (size_t)snprintf(list + used, size - used, "%s%zu", i ? "," : "", i);
    globfree(&devices);
}

/* Workers get equally many, since the slowest sets the pace. With too few, they take turns. */
static void take_gpus(struct share share)
{
    char list[MAX_GPUS * 48], *names[MAX_GPUS] = {0};
    int count = 0;
    list_gpus(list, sizeof list);
    for (char *rest = list; rest && *rest && count < MAX_GPUS;)
        names[count++] = strsep(&rest, ",");
    if (count == 0)
        return;
    int each = count > share.count ? count / share.count : 1, first = share.index * each % count;
    char own[sizeof list] = "";
    for (int i = 0, used = 0; i < count; i++) {
        if (i >= first && i < first + each)
            used +=
                snprintf(own + used, sizeof own - (size_t)used, "%s%s", used ? "," : "", names[i]);
    }
    setenv("CUDA_VISIBLE_DEVICES", own, true);
}

void seat_take(const void *context)
{
    const struct seat *seat = context;
    setenv("PSD_PS", seat->servers, true);
    setenv("PSD_JOB", seat->job_name, true);
    setenv("PSD_SECRET_FILE", seat->secret_file, true);
    set_number("PSD_RANK", seat->job.index, true);
    set_number("PSD_WORKERS", seat->job.count, true);
    set_number("PSD_LOCAL_RANK", seat->host.index, true);
    set_number("PSD_LOCAL_WORKERS", seat->host.count, true);
    setenv("PYTHONUNBUFFERED", "1", false);
    if (seat->cpus.count > 1) {
        int cores = usable_cores();
        int threads = cores > seat->cpus.count ? cores / seat->cpus.count : 1;
        set_number("OMP_NUM_THREADS", threads, false);
        set_number("PSD_WORKER_THREADS", threads, false);
    }
    if (seat->gpus.count > 1)
        take_gpus(seat->gpus);
}
