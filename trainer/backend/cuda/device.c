/* Finding and opening GPUs, their memory, and the failure that sticks to each. */
#include "trainer/backend/cuda/device.h"

#include "trainer/backend/cuda/explain.h"

#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)

/* What the libraries' handles, kernels that load late and recordings take after planning. */
#define RESERVE_BYTES (512 * MIB)

int check_cuda(cudaError_t status, const char *what, struct error *error)
{
    if (status == cudaSuccess)
        return 0;
    return error_set(error, "CUDA failed in %s: %s (%s)", what, cudaGetErrorString(status),
                     cudaGetErrorName(status));
}

int gpu_select(const struct gpu *gpu, struct error *error)
{
    return check_cuda(cudaSetDevice(gpu->index), "selecting the device", error);
}

void gpu_fail(struct gpu *gpu, const struct error *error)
{
    pthread_mutex_lock(&gpu->failure_lock);
    if (!gpu->failed) {
        error_format(&gpu->failure, "GPU %d: %s", gpu->index, error->text);
        gpu->failed = true;
    }
    pthread_mutex_unlock(&gpu->failure_lock);
}

int gpu_report(struct gpu *gpu, struct error *error)
{
    return gpu->failed ? error_set(error, "%s", gpu->failure.text) : 0;
}

int gpu_count(struct error *error)
{
    int count = 0, driver_version = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0)
        return count;
    cudaDriverGetVersion(&driver_version);
    return explain_no_gpu(status, driver_version, getenv("CUDA_VISIBLE_DEVICES"), error);
}

/* PSD_CUDA_PLAIN=1 is the way out should a fast path misbehave on some GPU. */
static bool plain_is_asked_for(void)
{
    const char *value = getenv("PSD_CUDA_PLAIN");
    return value && *value && strcmp(value, "0") != 0;
}

static int describe(struct gpu *gpu, const struct device_options *options, struct error *error)
{
    struct cudaDeviceProp properties;
    struct cudaFuncAttributes attributes;
    if (gpu_select(gpu, error) < 0 ||
        check_cuda(cudaGetDeviceProperties(&properties, gpu->index), "reading properties", error))
        return -1;
    const void *kernel = kernel_function(KERNEL_optimize, (struct format){false, 1});
    struct gpu_support support = {
        .name = properties.name,
        .major = properties.major,
        .minor = properties.minor,
        .kernels = cudaFuncGetAttributes(&attributes, kernel),
        .cudnn_version = cudnnGetVersion(),
    };
    cudaDriverGetVersion(&support.driver_version);
    if (check_gpu_support(&support, error) < 0)
        return -1;

    bool bf16 = options->precision != PRECISION_FP32 && properties.major >= 8;
    struct device *device = &gpu->traits.device;
    snprintf(device->name, sizeof device->name, "%.*s", (int)sizeof device->name - 1,
             properties.name);
    device->backend = &psd_cuda_backend;
    device->memory_bytes = properties.totalGlobalMem;
    device->precision = bf16 ? PRECISION_BF16 : PRECISION_FP32;
    device->input_channel_unit = gpu_channel_unit(bf16);
    gpu->traits.plain = options->plain || plain_is_asked_for();
    gpu->traits.multiprocessors = properties.multiProcessorCount;
    gpu->traits.gemm_workspace_bytes = (properties.major >= 9 ? 32 : 4) * MIB;
    gpu->major = properties.major;
    gpu->exact = options->exact;
    gpu->deterministic = options->deterministic;
    return 0;
}

struct device *gpu_open(const struct device_options *options, struct error *error)
{
    int count = gpu_count(error);
    if (count < 0 || check_gpu_index(options->index, count, getenv("CUDA_VISIBLE_DEVICES"), error))
        return NULL;
    struct gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        error_format(error, "out of memory");
        return NULL;
    }
    struct device *device = &gpu->traits.device;
    gpu->index = options->index;
    pthread_mutex_init(&gpu->plans_lock, NULL);
    pthread_mutex_init(&gpu->failure_lock, NULL);
    if (describe(gpu, options, error) == 0)
        gpu->trials = stream_create(device, error);
    if (gpu->trials && stream_need_cudnn(gpu->trials, error) == 0)
        return device;
    error_prepend(error, "cannot use GPU %d", options->index);
    gpu_close(device);
    return NULL;
}

void gpu_close(struct device *device)
{
    struct gpu *gpu = (struct gpu *)device;
    if (!gpu)
        return;
    cudaSetDevice(gpu->index);
    convolutions_free(gpu);
    stream_destroy(gpu->trials);
    pthread_mutex_destroy(&gpu->plans_lock);
    pthread_mutex_destroy(&gpu->failure_lock);
    free(gpu);
}

/* A plain device reaches no other, which makes its sums go through copies. */
bool gpu_reach(struct device *device, struct device *peer)
{
    const struct gpu *gpu = (struct gpu *)device, *other = (struct gpu *)peer;
    if (device == peer)
        return true;
    if (peer->backend != device->backend || gpu->traits.plain)
        return false;
    if (gpu->index == other->index)
        return true;
    int possible = 0;
    if (cudaSetDevice(gpu->index) != cudaSuccess ||
        cudaDeviceCanAccessPeer(&possible, gpu->index, other->index) != cudaSuccess || !possible)
        return false;
    cudaError_t status = cudaDeviceEnablePeerAccess(other->index, 0);
    return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
}

size_t gpu_available_bytes(struct device *device)
{
    size_t free_bytes = 0, total_bytes = 0;
    if (cudaSetDevice(((struct gpu *)device)->index) != cudaSuccess ||
        cudaMemGetInfo(&free_bytes, &total_bytes) != cudaSuccess)
        return 0;
    return free_bytes > RESERVE_BYTES ? free_bytes - RESERVE_BYTES : 0;
}

void *gpu_allocate(struct device *device, size_t bytes, struct error *error)
{
    const struct gpu *gpu = (struct gpu *)device;
    void *memory = NULL;
    if (gpu_select(gpu, error) < 0)
        return NULL;
    cudaError_t status = cudaMalloc(&memory, bytes ? bytes : 1);
    if (status == cudaErrorMemoryAllocation)
        error_format(error,
                     "GPU %d has too little memory: %zu MiB more are needed, and %zu of its %zu "
                     "MiB are available; use a smaller --batch-size, or see with nvidia-smi what "
                     "else uses it",
                     gpu->index, (size_t)divide_up(bytes, MIB), gpu_available_bytes(device) / MIB,
                     device->memory_bytes / MIB);
    else
        check_cuda(status, "allocating memory", error);
    return status == cudaSuccess ? memory : NULL;
}

void gpu_free(struct device *device, void *memory)
{
    if (memory && cudaSetDevice(((struct gpu *)device)->index) == cudaSuccess)
        cudaFree(memory);
}

int gpu_pin(struct device *device, void *memory, size_t bytes, struct error *error)
{
    if (gpu_select((struct gpu *)device, error) < 0)
        return -1;
    return check_cuda(cudaHostRegister(memory, bytes, cudaHostRegisterPortable),
                      "pinning host memory", error);
}

void gpu_unpin(struct device *device, void *memory)
{
    if (memory && cudaSetDevice(((struct gpu *)device)->index) == cudaSuccess)
        cudaHostUnregister(memory);
}
