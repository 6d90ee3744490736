#include "trainer/backend/cuda/explain.h"

int explain_no_gpu(cudaError_t status, int driver_version, const char *visible, struct error *error)
{
    if (status == cudaErrorStubLibrary)
        return error_set(error, "libcuda.so.1 is the CUDA toolkit's stub and not a driver; take "
                                "its folder out of LD_LIBRARY_PATH");
    if (status == cudaErrorInsufficientDriver && driver_version > 0)
        return error_set(
            error,
            "the NVIDIA driver is too old: it supports CUDA %d.%d, and worker was "
            "built with CUDA %d.%d; update the driver, or build with a CUDA %d toolkit",
            driver_version / 1000, driver_version % 1000 / 10, CUDART_VERSION / 1000,
            CUDART_VERSION % 1000 / 10, driver_version / 1000);
    if (status == cudaErrorInsufficientDriver)
        return error_set(error, "libcuda.so.1 is not a working NVIDIA driver; install one, and "
                                "check it with nvidia-smi");
    if (status == cudaErrorSystemDriverMismatch)
        return error_set(error, "the NVIDIA driver's library and its kernel module are of "
                                "different versions; restart the host to finish the update");
    if (status != cudaSuccess && status != cudaErrorNoDevice)
        return error_set(error, "CUDA does not start: %s (%s); check the driver with nvidia-smi",
                         cudaGetErrorString(status), cudaGetErrorName(status));
    if (visible)
        return error_set(error,
                         "CUDA_VISIBLE_DEVICES='%s' leaves no GPU; unset it, or name one "
                         "that nvidia-smi lists",
                         visible);
    return error_set(error, "the NVIDIA driver finds no GPU; check with nvidia-smi, and in a "
                            "container that it was given one");
}

int check_gpu_index(int index, int count, const char *visible, struct error *error)
{
    if (index >= 0 && index < count)
        return 0;
    if (visible)
        return error_set(error,
                         "there is no GPU %d: CUDA_VISIBLE_DEVICES='%s' leaves %d GPU%s, numbered "
                         "from 0",
                         index, visible, count, plural(count));
    return error_set(error, "there is no GPU %d: this host has %d GPU%s, numbered from 0", index,
                     count, plural(count));
}
