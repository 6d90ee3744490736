/* cuDNN execution plans for one pass of one convolution, through the backend API.
 * Planning touches no GPU: it works from a handle or from the mere description of a device. */
#pragma once

#include "proto/base/error.h"
#include "trainer/backend/cuda/conv_problem.h"

#include <cudnn.h>

/* An engine that is known to be faulty from one version of cuDNN to before another. */
struct erratum {
    enum conv_pass pass;
    int engine; /* its global index, which means nothing in other versions */
    int major;  /* of the compute capability; 0 for all */
    size_t first_version, end_version;
};

/* It ends with an entry of zeros. */
extern const struct erratum plan_errata[];

struct planner {
    cudnnHandle_t handle;            /* NULL to plan for `device` */
    cudnnBackendDescriptor_t device; /* finalized device properties */
    size_t workspace_limit_bytes;
    const struct erratum *errata;
    int major; /* of the GPU's compute capability */
    bool tf32; /* fp32 may use TF32 where the GPU has it, and Winograd's method and FFTs */
    bool deterministic;
};

struct plan {
    cudnnBackendDescriptor_t execution, config;
    size_t workspace_bytes;
    int engine;
    bool tensor_cores, deterministic;
};

#define PLAN_MAX_CANDIDATES 8

/* The plans for a problem, cuDNN's favourite first, and the descriptors that they stand on. */
struct plan_set {
    struct plan plans[PLAN_MAX_CANDIDATES];
    int count;
    cudnnBackendDescriptor_t x, filter, y, convolution, operation, graph;
};

/* The most workspace that a plan may ask for, on a GPU with this much memory. */
static inline size_t plan_workspace_limit(size_t memory_bytes)
{
    return min_u64(memory_bytes / 32, (size_t)1 << 30);
}

/* Finds at least one plan that the planner allows. Free the set after a failure too. */
int plan_find(const struct planner *planner, const struct conv_problem *problem,
              struct plan_set *set, struct error *error);

/* Puts the problem in words before the error, and returns -1. */
int plan_blame(const struct conv_problem *problem, struct error *error);

/* Makes plans[index] the only plan. */
void plan_keep(struct plan_set *set, int index);

void plan_free(struct plan_set *set);

/* Ties buffers into a variant pack. The caller destroys *pack, after a failure too. */
int plan_bind(const struct conv_buffers *buffers, cudnnBackendDescriptor_t *pack,
              struct error *error);

/* 0 for success; else -1, with cuDNN's own account of what `what` ran into. */
int check_cudnn(cudnnStatus_t status, const char *what, struct error *error);
