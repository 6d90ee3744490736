/* Matrix products through cuBLAS. */
#include "trainer/backend/cuda/stream.h"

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
