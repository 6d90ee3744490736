/* A GPU and its streams, as the files that call CUDA share them. Functions without a comment are
 * entries of the table in backend.h. */
#ifndef PSD_CUDA_DEVICE_H
#define PSD_CUDA_DEVICE_H

#include "trainer/backend/cuda/plan.h"
#include "trainer/backend/cuda/queue.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdatomic.h>

struct gpu {
    struct gpu_traits traits;
    int index;
    int major; /* of its compute capability */
    bool exact, deterministic;

    /* cuDNN's plans are not safe to share among threads, so this covers their use as well. */
    pthread_mutex_t plans_lock;
    struct convolution *convolutions;
    struct stream *trials; /* on which plans are made and timed */

    pthread_mutex_t failure_lock;
    atomic_bool failed;
    struct error failure; /* never changes once `failed` is set */
};

struct stream {
    struct gpu *gpu;
    cudaStream_t cuda;
    cudaEvent_t idle;
    cudnnHandle_t cudnn; /* the two handles are made at their first use */
    cublasHandle_t cublas;
    bool recording, refused;
};

/* The module's one exported symbol. */
extern const struct backend psd_cuda_backend;

/* 0 for success; else -1, with CUDA's account of what `what` ran into. */
int check_cuda(cudaError_t status, const char *what, struct error *error);

/* Makes the GPU the calling thread's current one. */
int gpu_select(const struct gpu *gpu, struct error *error);

/* Keeps the device's first failure, and tells it again. */
void gpu_fail(struct gpu *gpu, const struct error *error);
int gpu_report(struct gpu *gpu, struct error *error);

/* Comes before any work is queued: selects the GPU, and is false if the work is to be left out. */
bool stream_ready(struct stream *stream);

/* Work could not be queued. That spoils the recording if there is one, and else the device. */
void stream_fail(struct stream *stream, const struct error *error);

/* These make a handle, if it is not there yet. The GPU is selected. */
int stream_need_cublas(struct stream *stream, struct error *error);
int stream_need_cudnn(struct stream *stream, struct error *error);

void convolutions_free(struct gpu *gpu);

int gpu_count(struct error *error);
struct device *gpu_open(const struct device_options *options, struct error *error);
void gpu_close(struct device *device);
bool gpu_reach(struct device *device, struct device *peer);
size_t gpu_available_bytes(struct device *device);
void *gpu_allocate(struct device *device, size_t bytes, struct error *error);
void gpu_free(struct device *device, void *memory);
int gpu_pin(struct device *device, void *memory, size_t bytes, struct error *error);
void gpu_unpin(struct device *device, void *memory);

struct stream *stream_create(struct device *device, struct error *error);
void stream_destroy(struct stream *stream);
int stream_finish(struct stream *stream, struct error *error);
void stream_wait(struct stream *stream, struct event *event);
void stream_copy(struct stream *stream, void *to, const void *from, size_t bytes);
void stream_zero(struct stream *stream, void *memory, size_t bytes);

struct event *event_create(struct device *device, struct error *error);
struct event *timer_event_create(struct device *device, struct error *error);
int64_t timer_gap_ns(struct event *from, struct event *to);
void event_destroy(struct event *event);
void event_record(struct event *event, struct stream *stream);
bool event_done(struct event *event);
int event_finish(struct event *event, struct error *error);

bool record_begin(struct stream *stream);
struct recording *record_end(struct stream *stream);
void recording_replay(struct stream *stream, struct recording *recording);
void recording_destroy(struct recording *recording);

#endif
