#include "trainer/backend/cuda/plan.h"

#include <string.h>

enum {
    UID_X = 1,
    UID_FILTER,
    UID_Y,
};

/* How far down one of cuDNN's lists we look. */
#define MAX_CONFIGS 64

/* The engines that PyTorch 2.16 keeps out of two-dimensional convolutions. A trial cannot weed them
 * out: an illegal access ends the process's use of the GPU. */
const struct erratum plan_errata[] = {
    /* These may call a kernel of cuBLASLt that goes out of bounds. */
    {CONV_FORWARD, 58, 12, 92300, SIZE_MAX},
    {CONV_BACKWARD_DATA, 63, 12, 92300, SIZE_MAX},
    {CONV_BACKWARD_FILTER, 63, 12, 92300, SIZE_MAX},
    /* Its results differ from run to run on some GPUs. */
    {CONV_FORWARD, 5, 0, 92301, 92400},
    {0},
};

int check_cudnn(cudnnStatus_t status, const char *what, struct error *error)
{
    if (status == CUDNN_STATUS_SUCCESS)
        return 0;
    char detail[400] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    for (char *at = strchr(detail, '\n'); at; at = strchr(at, '\n'))
        *at = ' ';
    return error_set(error, "cuDNN failed in %s: %s%s%s", what, cudnnGetErrorString(status),
                     detail[0] ? ": " : "", detail);
}

struct attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    int64_t count; /* 0 leaves the attribute out */
    const void *values;
};

/* Creates, fills and finalizes a descriptor. The caller destroys *out, after a failure too. */
static cudnnStatus_t build(cudnnBackendDescriptor_t *out, cudnnBackendDescriptorType_t type,
                           const struct attribute *attributes, size_t count)
{
    cudnnStatus_t status = cudnnBackendCreateDescriptor(type, out);
    for (const struct attribute *a = attributes; a < attributes + count; a++)
        if (status == CUDNN_STATUS_SUCCESS && a->count)
            status = cudnnBackendSetAttribute(*out, a->name, a->type, a->count, a->values);
    return status == CUDNN_STATUS_SUCCESS ? cudnnBackendFinalize(*out) : status;
}

static void destroy(cudnnBackendDescriptor_t *descriptor)
{
    if (*descriptor)
        cudnnBackendDestroyDescriptor(*descriptor);
    *descriptor = NULL;
}

/* Dimensions are always listed N, C, H, W. Only the strides say that channels come last. */
static cudnnStatus_t build_tensor(cudnnBackendDescriptor_t *out, int64_t uid, bool bf16,
                                  struct shape shape)
{
    const int64_t dimensions[] = {shape.n, shape.c, shape.h, shape.w};
    const int64_t row = (int64_t)shape.w * shape.c, strides[] = {shape.h * row, 1, row, shape.c};
    const int64_t alignment = 16;
    const cudnnDataType_t type = bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
    const struct attribute attributes[] = {
        {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type},
        {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, 4, dimensions},
        {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, 4, strides},
        {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, 1, &uid},
        {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, 1, &alignment},
    };
    return build(out, CUDNN_BACKEND_TENSOR_DESCRIPTOR, attributes, COUNT_OF(attributes));
}

static cudnnStatus_t build_convolution(struct plan_set *set, const struct conv_problem *problem)
{
    const int64_t rank = 2, dilation[] = {1, 1};
    const int64_t pad[] = {problem->pad_h, problem->pad_w};
    const int64_t stride[] = {problem->stride, problem->stride};
    const cudnnDataType_t compute = CUDNN_DATA_FLOAT;
    const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
    const struct attribute attributes[] = {
        {CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &compute},
        {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode},
        {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, 1, &rank},
        {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, 2, pad},
        {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, 2, pad},
        {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, 2, dilation},
        {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, 2, stride},
    };
    return build(&set->convolution, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, attributes,
                 COUNT_OF(attributes));
}

#define PASS_NAMES(pass, x, filter, y)                                                             \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##x,                                                 \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##filter,                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_##y,                                             \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_CONV_DESC,                                       \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_ALPHA,                                           \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##pass##_BETA

static const struct pass {
    const char *name;
    cudnnBackendDescriptorType_t type;
    cudnnBackendAttributeName_t x, filter, y, convolution, alpha, beta;
} passes[] = {
    [CONV_FORWARD] = {"forward", CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                      PASS_NAMES(FORWARD, X, W, Y)},
    [CONV_BACKWARD_DATA] = {"input gradient",
                            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                            PASS_NAMES(BWD_DATA, DX, W, DY)},
    [CONV_BACKWARD_FILTER] = {"weight gradient",
                              CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                              PASS_NAMES(BWD_FILTER, X, DW, DY)},
};

static cudnnStatus_t build_operation(struct plan_set *set, const struct conv_problem *problem)
{
    const struct pass *pass = &passes[problem->pass];
    const float alpha = 1, beta = problem->accumulate ? 1 : 0;
    const struct attribute attributes[] = {
        {pass->x, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->x},
        {pass->filter, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->filter},
        {pass->y, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->y},
        {pass->convolution, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->convolution},
        {pass->alpha, CUDNN_TYPE_FLOAT, 1, &alpha},
        {pass->beta, CUDNN_TYPE_FLOAT, 1, &beta},
    };
    return build(&set->operation, pass->type, attributes, COUNT_OF(attributes));
}

static int build_graph(const struct planner *planner, const struct conv_problem *p,
                       struct plan_set *set, struct error *error)
{
    const struct attribute attributes[] = {
        {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->operation},
        {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, planner->handle != NULL,
         &planner->handle},
    };
    if (check_cudnn(build_tensor(&set->x, UID_X, p->bf16, p->x), "describing the input", error) ||
        check_cudnn(build_tensor(&set->filter, UID_FILTER, p->bf16, p->filter),
                    "describing the filter", error) ||
        check_cudnn(build_tensor(&set->y, UID_Y, p->bf16, p->y), "describing the output", error) ||
        check_cudnn(build_convolution(set, p), "describing the window", error) ||
        check_cudnn(build_operation(set, p), "describing the operation", error))
        return -1;
    return check_cudnn(build(&set->graph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, attributes,
                             COUNT_OF(attributes)),
                       "building the graph", error);
}

#define NOTE(name) (UINT64_C(1) << CUDNN_NUMERICAL_NOTE_##name)

/* A configuration's engine, and its numerical notes as bits. Later versions have more kinds. */
static bool read_engine(cudnnBackendDescriptor_t config, int64_t *index, uint64_t *bits)
{
    cudnnBackendNumericalNote_t notes[64];
    cudnnBackendDescriptor_t engine = NULL;
    int64_t count = 0;
    bool read =
        !cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine) &&
        !cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                  CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, &engine) &&
        !cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1,
                                  &count, index) &&
        !cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                  CUDNN_TYPE_NUMERICAL_NOTE, COUNT_OF(notes), &count, notes);
    *bits = 0;
    for (int64_t i = 0; read && i < count; i++)
        if (notes[i] < 64)
            *bits |= UINT64_C(1) << notes[i];
    destroy(&engine);
    return read;
}

static uint64_t forbidden_notes(const struct planner *planner, const struct conv_problem *problem)
{
    uint64_t notes = NOTE(DOWN_CONVERT_INPUTS) | NOTE(REDUCED_PRECISION_REDUCTION);
    if (planner->deterministic)
        notes |= NOTE(NONDETERMINISTIC);
    if (!problem->bf16 && !planner->tf32)
        notes |= NOTE(TENSOR_CORE) | NOTE(FFT) | NOTE(WINOGRAD);
    return notes;
}

static bool is_faulty(const struct planner *planner, enum conv_pass pass, int64_t engine)
{
    size_t version = cudnnGetVersion();
    for (const struct erratum *e = planner->errata; e->end_version; e++)
        if (e->pass == pass && e->engine == engine && (!e->major || e->major == planner->major) &&
            version >= e->first_version && version < e->end_version)
            return true;
    return false;
}

/* Adds a plan to the set, and takes *config, if cuDNN can build one that the planner allows. */
static void try_config(const struct planner *planner, const struct conv_problem *problem,
                       cudnnBackendDescriptor_t *config, struct plan_set *set)
{
    int64_t engine;
    uint64_t notes;
    if (!read_engine(*config, &engine, &notes) || notes & forbidden_notes(planner, problem) ||
        is_faulty(planner, problem->pass, engine))
        return;
    const struct attribute attributes[] = {
        {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, config},
        {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, planner->handle != NULL,
         &planner->handle},
#if CUDNN_VERSION >= 90800
        {CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, CUDNN_TYPE_BACKEND_DESCRIPTOR, !planner->handle,
         &planner->device},
#endif
    };
    cudnnBackendDescriptor_t execution = NULL;
    int64_t workspace_bytes = 0, count;
    if (build(&execution, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, attributes,
              COUNT_OF(attributes)) ||
        cudnnBackendGetAttribute(execution, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                 CUDNN_TYPE_INT64, 1, &count, &workspace_bytes) ||
        (size_t)workspace_bytes > planner->workspace_limit_bytes) {
        destroy(&execution);
        return;
    }
    set->plans[set->count++] = (struct plan){
        .execution = execution,
        .config = *config,
        .workspace_bytes = (size_t)workspace_bytes,
        .engine = (int)engine,
        .tensor_cores = notes & NOTE(TENSOR_CORE),
        .deterministic = !(notes & NOTE(NONDETERMINISTIC)),
    };
    *config = NULL;
}

/* An unsupported problem is no failure here: cuDNN answers it with an empty list. */
static int search(const struct planner *planner, const struct conv_problem *problem,
                  cudnnBackendHeurMode_t mode, struct plan_set *set, struct error *error)
{
    const struct attribute attributes[] = {
        {CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &set->graph},
        {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode},
#if CUDNN_VERSION >= 90800
        {CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, CUDNN_TYPE_BACKEND_DESCRIPTOR, !planner->handle,
         &planner->device},
#endif
    };
    cudnnBackendDescriptor_t heuristics = NULL, configs[MAX_CONFIGS] = {0};
    cudnnStatus_t status =
        build(&heuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, attributes, COUNT_OF(attributes));
    for (int i = 0; i < MAX_CONFIGS && status == CUDNN_STATUS_SUCCESS; i++)
        status = cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &configs[i]);
    int64_t count = 0;
    if (status == CUDNN_STATUS_SUCCESS)
        status =
            cudnnBackendGetAttribute(heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                     CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_CONFIGS, &count, configs);
    int result = check_cudnn(status, "listing engines", error);
    for (int i = 0; i < MAX_CONFIGS; i++) {
        if (result == 0 && i < count && set->count < PLAN_MAX_CANDIDATES)
            try_config(planner, problem, &configs[i], set);
        destroy(&configs[i]);
    }
    destroy(&heuristics);
    return result;
}

int plan_find(const struct planner *planner, const struct conv_problem *p, struct plan_set *set,
              struct error *error)
{
    *set = (struct plan_set){0};
    if (build_graph(planner, p, set, error) == 0) {
        search(planner, p, CUDNN_HEUR_MODE_A, set, error);
        if (!set->count && search(planner, p, CUDNN_HEUR_MODE_FALLBACK, set, error) == 0)
            error_format(error,
                         "cuDNN has no%s plan within %zu MiB of workspace; try a smaller "
                         "--batch-size",
                         planner->deterministic ? " deterministic" : "",
                         planner->workspace_limit_bytes >> 20);
    }
    return set->count ? 0 : plan_blame(p, error);
}

int plan_blame(const struct conv_problem *p, struct error *error)
{
    return error_wrap(error, "the %s pass of a %dx%d convolution from %dx%dx%dx%d to %d channels",
                      passes[p->pass].name, p->filter.h, p->filter.w, p->x.n, p->x.h, p->x.w,
                      p->x.c, p->y.c);
}

static void drop_plans(struct plan_set *set, int first)
{
    for (; set->count > first; set->count--) {
        destroy(&set->plans[set->count - 1].execution);
        destroy(&set->plans[set->count - 1].config);
    }
}

void plan_keep(struct plan_set *set, int index)
{
    struct plan kept = set->plans[index];
    set->plans[index] = set->plans[0];
    set->plans[0] = kept;
    drop_plans(set, 1);
}

void plan_free(struct plan_set *set)
{
    drop_plans(set, 0);
    destroy(&set->graph);
    destroy(&set->operation);
    destroy(&set->convolution);
    destroy(&set->y);
    destroy(&set->filter);
    destroy(&set->x);
}

int plan_bind(const struct conv_buffers *buffers, cudnnBackendDescriptor_t *pack,
              struct error *error)
{
    const int64_t uids[] = {UID_X, UID_FILTER, UID_Y};
    void *const pointers[] = {buffers->x, buffers->filter, buffers->y};
    const struct attribute attributes[] = {
        {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, uids},
        {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3, pointers},
        {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &buffers->workspace},
    };
    return check_cudnn(
        build(pack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, attributes, COUNT_OF(attributes)),
        "binding buffers", error);
}
