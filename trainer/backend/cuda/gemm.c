/* Matrix products through cuBLAS. */
#include "trainer/backend/cuda/device.h"

static int check_cublas(cublasStatus_t status, const char *what, struct error *error)
{
    if (status == CUBLAS_STATUS_SUCCESS)
        return 0;
    return error_set(error, "cuBLAS failed in %s: %s", what, cublasGetStatusString(status));
}

int stream_need_cublas(struct stream *stream, struct error *error)
{
    if (stream->cublas)
        return 0;
    cublasHandle_t handle;
    if (check_cublas(cublasCreate(&handle), "starting", error) < 0)
        return -1;
    /* Without the flag, a product that is split along k may add its parts in bf16. */
    cublasMath_t math = CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    if (check_cublas(cublasSetStream(handle, stream->cuda), "taking a stream", error) < 0 ||
        check_cublas(cublasSetMathMode(handle, math), "setting its arithmetic", error) < 0) {
        cublasDestroy(handle);
        return -1;
    }
    stream->cublas = handle;
    return 0;
}

/* With a workspace of ours cuBLAS allocates nothing, so a recording holds only kernels. */
static int multiply(struct stream *stream, const struct gemm *g, struct error *error)
{
    const struct gpu *gpu = stream->gpu;
    const float one = 1, zero = 0;
    cudaDataType type = g->bf16 ? CUDA_R_16BF : CUDA_R_32F;
    bool tf32 = !g->bf16 && !gpu->exact && gpu->major >= 8;
    cublasComputeType_t compute = tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    if (stream_need_cublas(stream, error) < 0 ||
        check_cublas(
            cublasSetWorkspace(stream->cublas, g->workspace, gpu->traits.gemm_workspace_bytes),
            "taking a workspace", error) < 0)
        return -1;
    cublasStatus_t status =
        cublasGemmEx(stream->cublas, g->transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N,
                     g->transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N, g->m, g->n, g->k, &one, g->a, type,
                     gemm_stride_a(g), g->b, type, gemm_stride_b(g), &zero, g->c,
                     g->c_bf16 ? CUDA_R_16BF : CUDA_R_32F, g->m, compute, CUBLAS_GEMM_DEFAULT);
    return check_cublas(status, "a matrix product", error);
}

void queue_gemm(struct stream *stream, const struct gemm *gemm)
{
    struct error error;
    if (stream_ready(stream) && multiply(stream, gemm, &error) < 0)
        stream_fail(stream, &error);
}
