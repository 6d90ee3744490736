/* Loads the CUDA back end when it is asked for. It is a module because cuDNN and cuBLAS cost time
 * and 200 MB at start, and so that one build runs on hosts with and without them. */
#include "proto/base/error.h"
#include "trainer/backend/backend.h"

#ifndef PSD_CUDA_MODULE

const struct backend *backend_cuda(struct error *error)
{
    error_format(error, "this build has no CUDA back end; with the CUDA toolkit and cuDNN 9 "
                        "installed, build again with -Dcuda=enabled");
    return NULL;
}

#else

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A program in the build folder takes the module that was built with it. An installed one finds it
 * by the way from its own folder, so the prefix may move. */
static int find_module(char *path, size_t size, struct error *error)
{
    char program[PATH_MAX], build[PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        return error_set(error,
                         "cannot find the CUDA back end without /proc/self/exe; mount /proc");
    *strrchr(program, '/') = '\0';
    const char *folder = program, *way = PSD_CUDA_FROM_BINDIR;
    if (realpath(PSD_BUILD_ROOT, build)) {
        size_t length = strlen(build);
        snprintf(path, size, "%s/%s/%s", program, way, PSD_CUDA_MODULE);
        if (strncmp(program, build, length) == 0 && access(path, F_OK) < 0) {
            folder = build;
            way = "trainer/backend/cuda";
        }
    }
    snprintf(path, size, "%s/%s/%s", folder, way, PSD_CUDA_MODULE);
    if (access(path, F_OK) < 0)
        return error_set(
            error, "the CUDA back end %s is missing; build and install all of psd again", path);
    return 0;
}

static void explain_dlopen(const char *reason, struct error *error)
{
    if (strstr(reason, "libcudnn"))
        error_format(error,
                     "cuDNN 9 cannot be loaded (%s); install it, or add its folder to "
                     "LD_LIBRARY_PATH (PyTorch has one in site-packages/nvidia/cudnn/lib)",
                     reason);
    else if (strstr(reason, "libcublas"))
        error_format(error,
                     "cuBLAS cannot be loaded (%s); install that version of CUDA, or add its "
                     "folder to LD_LIBRARY_PATH",
                     reason);
    else
        error_format(error, "the CUDA back end cannot be loaded: %s", reason);
}

/* Nothing is ever unloaded: NVIDIA's libraries keep threads and exit handlers. */
const struct backend *backend_cuda(struct error *error)
{
    if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL)) {
        error_format(error, "no NVIDIA driver is installed (libcuda.so.1 does not load); install "
                            "one, or start the container with its GPUs");
        return NULL;
    }
    char path[2 * PATH_MAX];
    if (find_module(path, sizeof path, error) < 0)
        return NULL;
    void *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const struct backend *backend = module ? dlsym(module, "psd_cuda_backend") : NULL;
    if (!backend) {
        explain_dlopen(dlerror(), error);
        return NULL;
    }
    if (strcmp(backend->version, PSD_VERSION) != 0) {
        error_format(error, "%s is of version %s, and this program of %s; install both again", path,
                     backend->version, PSD_VERSION);
        return NULL;
    }
    return backend;
}

#endif
