/* How the CPU back end runs an operation. A kernel cuts its work into tasks whose results do not
 * depend on which thread takes them, so every run gives the same bits. */
#pragma once

#include "proto/base/bf16.h"
#include "proto/base/error.h"
#include "trainer/backend/op_math.h"

/* Compiles a function's loops for each width of vector, and picks one at run time. The loader
 * picks before ThreadSanitizer has started, which code that it has instrumented does not survive.
 */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* The workspace of one pass, in floats. */
struct space {
    size_t shared, per_thread;
};

/* A prepared operation. */
struct cpu_op {
    struct op op;
    const struct kernel *kernel;
    int threads;
    bool bf16; /* the type in which the kernel sees activations */

    /* The kernel's prepare() sets these. */
    struct space forward, backward;
    size_t saved_bytes;
    void *state;
};

/* One call. */
struct job {
    const struct cpu_op *self;
    const struct op *op;
    const struct op_buffers *buffers;
    float *shared, *scratch; /* 64-byte aligned */
    size_t scratch_floats;
    const void *context; /* for the kernel's own use */
    struct error *error;
};

struct kernel {
    bool float_only; /* bf16 activations are widened for it, and its results narrowed */

    /* Returns false if it cannot do this operation, or another would do it better. May be NULL. */
    bool (*prepare)(struct cpu_op *self);
    void (*release)(void *state); /* may be NULL */
    int (*forward)(const struct job *job);
    int (*backward)(const struct job *job);
};

/* `scratch` has space.per_thread floats. */
typedef void job_task(const struct job *job, size_t index, float *scratch);

/* Runs tasks 0 to count - 1 on the job's threads, with job.context set to `context`. */
void job_run(const struct job *job, size_t count, job_task *task, const void *context);

/* Where part `index` of `total` items begins, among `parts` nearly equal ones. */
static inline size_t part_begin(size_t total, size_t parts, size_t index)
{
    return total * index / parts;
}

/* Kernels compute on floats. These give them a stretch of an activation as floats: the activation
 * itself, or in bf16 a copy in `spare`. What floats_target() gave, floats_commit() stores. */
static inline const float *floats_read(const struct job *job, const void *tensor, size_t offset,
                                       size_t count, float *spare)
{
    if (!job->self->bf16)
        return (const float *)tensor + offset;
    bf16_widen(spare, (const uint16_t *)tensor + offset, count);
    return spare;
}

static inline float *floats_target(const struct job *job, void *tensor, size_t offset, float *spare)
{
    return job->self->bf16 ? spare : (float *)tensor + offset;
}

static inline void floats_commit(const struct job *job, void *tensor, size_t offset, size_t count,
                                 const float *target)
{
    if (job->self->bf16)
        bf16_narrow((uint16_t *)tensor + offset, target, count);
}

static inline size_t sample_count(struct shape shape)
{
    return (size_t)shape.h * (size_t)shape.w * (size_t)shape.c;
}

static inline size_t pixel_count(struct shape shape)
{
    return (size_t)shape.n * (size_t)shape.h * (size_t)shape.w;
}
