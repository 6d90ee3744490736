#include "trainer/backend/cuda/convolution.h"

#include "trainer/backend/cuda/stream.h"

#include <stdlib.h>

#define TIMED_RUNS 2
#define PROBE_BYTES ((size_t)1 << 16)

/* A byte that, repeated, is about 0.75 in both types. */
#define MARK 0x3F

struct convolution {
    struct convolution *next;
    struct conv_problem problem;
    struct plan_set set;
};

static int execute(struct stream *stream, const struct plan *plan,
                   const struct conv_buffers *buffers, int runs, struct error *error)
{
    cudnnBackendDescriptor_t pack = NULL;
    int result = plan_bind(buffers, &pack, error);
    for (int i = 0; i < runs && result == 0; i++)
        result = check_cudnn(cudnnBackendExecute(stream->cudnn, plan->execution, pack),
                             "a convolution", error);
    if (pack)
        cudnnBackendDestroyDescriptor(pack);
    return result;
}

void queue_convolution(struct stream *stream, struct convolution *convolution,
                       const struct conv_buffers *buffers)
{
    struct error error;
    if (!stream_ready(stream))
        return;
    pthread_mutex_lock(&stream->gpu->plans_lock);
    if (stream_need_cudnn(stream, &error) < 0 ||
        execute(stream, &convolution->set.plans[0], buffers, 1, &error) < 0)
        stream_fail(stream, &error);
    pthread_mutex_unlock(&stream->gpu->plans_lock);
}

/* Scratch memory in which plans run on zeros. */
struct trial {
    struct stream *stream;
    const struct conv_problem *problem;
    struct conv_buffers buffers;
    size_t x_bytes;
    cudaEvent_t start, stop;
    void *memory;
};

static size_t scratch_bytes(const struct conv_problem *problem, struct shape shape)
{
    return shape_count(shape) * (problem->bf16 ? 2 : 4);
}

static bool trial_open(struct trial *trial, const struct plan_set *set)
{
    const struct conv_problem *p = trial->problem;
    size_t workspace_bytes = 0;
    for (int i = 0; i < set->count; i++)
        workspace_bytes = max_u64(workspace_bytes, set->plans[i].workspace_bytes);
    trial->x_bytes = scratch_bytes(p, p->x);
    size_t filter_at = round_up(trial->x_bytes, 256);
    size_t y_at = filter_at + round_up(scratch_bytes(p, p->filter), 256);
    size_t workspace_at = y_at + round_up(scratch_bytes(p, p->y), 256);
    if (cudaMalloc(&trial->memory, workspace_at + workspace_bytes + 1) != cudaSuccess) {
        trial->memory = NULL;
        return false;
    }
    char *base = trial->memory;
    trial->buffers =
        (struct conv_buffers){base, base + filter_at, base + y_at, base + workspace_at};
    return cudaMemsetAsync(base, 0, workspace_at, trial->stream->cuda) == cudaSuccess &&
           cudaEventCreate(&trial->start) == cudaSuccess &&
           cudaEventCreate(&trial->stop) == cudaSuccess;
}

static void trial_close(struct trial *trial)
{
    cudaStreamSynchronize(trial->stream->cuda);
    if (trial->start)
        cudaEventDestroy(trial->start);
    if (trial->stop)
        cudaEventDestroy(trial->stop);
    cudaFree(trial->memory);
}

/* The first run also loads the plan's kernels. One that is to add zeros to x must leave x as it is:
 * a plan that overlooked the request would otherwise drop a gradient without a sign. */
static int try_plan(const struct trial *trial, const struct plan *plan, struct error *error)
{
    cudaStream_t stream = trial->stream->cuda;
    unsigned char probe[PROBE_BYTES];
    size_t bytes = trial->problem->accumulate ? min_u64(trial->x_bytes, sizeof probe) : 0;
    if (bytes && check_cuda(cudaMemsetAsync(trial->buffers.x, MARK, bytes, stream),
                            "marking an output", error) < 0)
        return -1;
    if (execute(trial->stream, plan, &trial->buffers, 1, error) < 0)
        return -1;
    if (bytes &&
        check_cuda(cudaMemcpyAsync(probe, trial->buffers.x, bytes, cudaMemcpyDeviceToHost, stream),
                   "reading an output", error) < 0)
        return -1;
    if (check_cuda(cudaStreamSynchronize(stream), "trying a convolution", error) < 0)
        return -1;
    for (size_t i = 0; i < bytes; i++)
        if (probe[i] != MARK)
            return error_set(error, "cuDNN's plan overwrites the gradient that it should add to");
    return 0;
}

/* Queues TIMED_RUNS runs, as one launch if there is a recording of them. */
static int queue_runs(const struct trial *trial, const struct plan *plan,
                      struct recording *recording, struct error *error)
{
    if (!recording)
        return execute(trial->stream, plan, &trial->buffers, TIMED_RUNS, error);
    recording_replay(trial->stream, recording);
    return gpu_report(trial->stream->gpu, error);
}

/* A small convolution takes less time than its launch, so it is timed as it will run: in a graph.
 * The untimed runs keep the GPU busy while the timed ones are queued. */
static int time_plan(const struct trial *trial, const struct plan *plan, float *milliseconds,
                     struct error *error)
{
    const char *what = "timing a convolution";
    cudaStream_t stream = trial->stream->cuda;
    struct recording *recording = NULL;
    if (record_begin(trial->stream)) {
        if (queue_runs(trial, plan, NULL, error) < 0)
            stream_fail(trial->stream, error);
        recording = record_end(trial->stream);
    }
    bool failed = queue_runs(trial, plan, recording, error) < 0 ||
                  check_cuda(cudaEventRecord(trial->start, stream), what, error) < 0 ||
                  queue_runs(trial, plan, recording, error) < 0 ||
                  check_cuda(cudaEventRecord(trial->stop, stream), what, error) < 0 ||
                  check_cuda(cudaEventSynchronize(trial->stop), what, error) < 0;
    recording_destroy(recording);
    if (failed)
        return -1;
    return check_cuda(cudaEventElapsedTime(milliseconds, trial->start, trial->stop), what, error);
}

/* The index of the fastest plan that works, or untimed of the first; -1 if none does. */
static int best_plan(const struct trial *trial, const struct plan_set *set, bool timed,
                     struct error *error)
{
    int best = -1;
    float best_ms = INFINITY;
    for (int i = 0; i < set->count; i++) {
        float ms;
        if (try_plan(trial, &set->plans[i], error) < 0)
            continue;
        if (!timed)
            return i;
        if (time_plan(trial, &set->plans[i], &ms, error) == 0 && ms < best_ms) {
            best = i;
            best_ms = ms;
        }
    }
    return best;
}

static int choose(struct gpu *gpu, struct convolution *convolution, struct error *error)
{
    const struct planner planner = {
        .handle = gpu->trials->cudnn,
        .workspace_limit_bytes = plan_workspace_limit(gpu->traits.device.memory_bytes),
        .errata = plan_errata,
        .major = gpu->major,
        .tf32 = !gpu->exact,
        .deterministic = gpu->deterministic,
    };
    struct plan_set *set = &convolution->set;
    if (gpu_select(gpu, error) < 0 || plan_find(&planner, &convolution->problem, set, error) < 0)
        return -1;

    /* With no room for a trial, cuDNN's favourite stands, unless it would have to prove that it
     * adds. The caller can say better than we whether the batch is too large. */
    struct trial trial = {.stream = gpu->trials, .problem = &convolution->problem};
    bool timed = !gpu->deterministic && !gpu->traits.plain && set->count > 1;
    int best = 0;
    if (trial_open(&trial, set))
        best = best_plan(&trial, set, timed, error);
    else if (convolution->problem.accumulate)
        best = error_set(error, "there is no memory for a trial");
    trial_close(&trial);
    if (best < 0)
        return plan_blame(&convolution->problem, error);
    plan_keep(set, best);
    return 0;
}

static struct convolution *find_or_add(struct gpu *gpu, const struct conv_problem *problem,
                                       struct error *error)
{
    for (struct convolution *known = gpu->convolutions; known; known = known->next)
        if (memcmp(&known->problem, problem, sizeof *problem) == 0)
            return known;
    struct convolution *convolution = calloc(1, sizeof *convolution);
    if (!convolution) {
        error_format(error, "out of memory");
        return NULL;
    }
    convolution->problem = *problem;
    if (choose(gpu, convolution, error) < 0) {
        plan_free(&convolution->set);
        free(convolution);
        return NULL;
    }
    convolution->next = gpu->convolutions;
    gpu->convolutions = convolution;
    return convolution;
}

struct convolution *convolution_prepare(struct device *device, const struct conv_problem *problem,
                                        size_t *workspace_bytes, struct error *error)
{
    struct gpu *gpu = (struct gpu *)device;
    pthread_mutex_lock(&gpu->plans_lock);
    struct convolution *convolution = find_or_add(gpu, problem, error);
    pthread_mutex_unlock(&gpu->plans_lock);
    if (convolution)
        *workspace_bytes = convolution->set.plans[0].workspace_bytes;
    return convolution;
}

void convolutions_free(struct gpu *gpu)
{
    while (gpu->convolutions) {
        struct convolution *convolution = gpu->convolutions;
        gpu->convolutions = convolution->next;
        plan_free(&convolution->set);
        free(convolution);
    }
}
