#include "trainer/team/devices.h"

#include "proto/base/cores.h"

#include <stdlib.h>

static const struct backend *choose_gpus(struct devices *devices, const struct options *options,
                                         gpu_source gpus, struct error *error)
{
    const struct backend *backend = gpus(error);
    int present = backend ? backend->count_devices(error) : -1;
    if (present == 0)
        error_format(error, "the driver lists none");
    if (present <= 0)
        return NULL;
    devices->count = (int)(options->gpus ? options->gpus : present);
    if (devices->count > UPDATE_MAX_DEVICES)
        devices->count = UPDATE_MAX_DEVICES;
    for (int i = 0; i < devices->count; i++) {
        devices->ids[i] = options->gpu_ids[i];
        if (devices->ids[i] >= present) {
            const char *visible = getenv("CUDA_VISIBLE_DEVICES");
            error_format(error, "there is no GPU %d: this host shows %d, numbered from 0%s%s",
                         devices->ids[i], present, visible ? ", under CUDA_VISIBLE_DEVICES=" : "",
                         visible ? visible : "");
            return NULL;
        }
    }
    return backend;
}

static const struct backend *choose_backend(struct devices *devices, const struct options *options,
                                            gpu_source gpus, struct error *error)
{
    if (!options->cpus) {
        const struct backend *backend = choose_gpus(devices, options, gpus, error);
        if (backend)
            return backend;
        if (options->gpus || options->parameter_device == PARAMETERS_ON_GPU) {
            error_prepend(error, "cannot use the GPUs that were asked for (--cpus 1 uses the CPU)");
            return NULL;
        }
        devices->why_cpu = *error;
    }
    devices->on_cpu = true;
    devices->count = options->cpus ? (int)options->cpus : 1;
    int threads = options->threads ? (int)options->threads : usable_cores();
    devices->threads = threads > devices->count ? threads / devices->count : 1;
    return backend_cpu();
}

/* Returns true if every device reaches every other. */
static bool find_peers(struct devices *devices)
{
    bool all = true;
    for (int i = 0; i < devices->count; i++) {
        struct device *device = devices->items[i];
        for (int j = 0; j < devices->count; j++) {
            if (j != i && device->backend->reach(device, devices->items[j]))
                devices->peers[i] |= 1U << j;
            else if (j != i)
                all = false;
        }
    }
    return all;
}

static void choose_update(struct devices *devices, const struct options *options)
{
    bool connected = find_peers(devices);
    bool needs_shard = options->servers || options->mode == LW_ASYNC;
    devices->teams =
        needs_shard && !options->servers && !options->evaluate_only ? devices->count : 1;
    bool several_gpus = !devices->on_cpu && devices->count > devices->teams;
    bool among_devices = !devices->on_cpu && (connected || !several_gpus);

    devices->update = UPDATE_PARAMETER_SERVER;
    if (options->evaluate_only && !options->servers)
        devices->update = UPDATE_REPLICATED;
    else if (options->update != UNSET)
        devices->update = (enum update_kind)options->update;
    else if (several_gpus && connected && options->parameter_device == UNSET)
        devices->update = needs_shard ? UPDATE_DISTRIBUTED_REPLICATED : UPDATE_REPLICATED;

    if (options->parameter_device != UNSET)
        among_devices = options->parameter_device == PARAMETERS_ON_GPU;
    bool central = devices->update == UPDATE_PARAMETER_SERVER;
    devices->sum_on_host = central && !among_devices;
    devices->resident =
        devices->update == UPDATE_REPLICATED || (central && among_devices && !needs_shard);
}

int devices_open(struct devices *devices, const struct options *options, gpu_source gpus,
                 const struct log *log, struct error *error)
{
    *devices = (struct devices){0};
    const struct backend *backend = choose_backend(devices, options, gpus, error);
    if (!backend)
        return -1;
    devices->cores = (int)divide_up((uint64_t)usable_cores(), (uint64_t)devices->count);
    struct device_options wanted = {
        .deterministic = options->deterministic,
        .threads = devices->on_cpu ? devices->threads : 1,
    };
    if (options->precision != UNSET)
        wanted.precision = options->precision == LW_BF16 ? PRECISION_BF16 : PRECISION_FP32;
    for (int i = 0; i < devices->count; i++) {
        wanted.index = devices->ids[i];
        devices->items[i] = backend->open(&wanted, error);
        if (!devices->items[i])
            return -1;
        if (wanted.precision == PRECISION_BF16 && devices->items[i]->precision != PRECISION_BF16 &&
            (i == 0 || !devices->on_cpu))
            log_warning(log, "%s has no fast bf16, so it computes in fp32",
                        devices->items[i]->name);
    }
    choose_update(devices, options);
    return 0;
}

void devices_close(struct devices *devices)
{
    for (int i = 0; i < devices->count && devices->items[i]; i++)
        devices->items[i]->backend->close(devices->items[i]);
}
