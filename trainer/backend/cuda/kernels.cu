/* Compiles each kernel of the list for the GPU, once for each of its formats. */
#include "trainer/backend/cuda/kernels/list.h"

#define X(name, args, formats, phases, shared_floats)                                              \
    template <bool BF16, int LANES>                                                                \
    __global__ void __launch_bounds__(BLOCK_THREADS, BLOCKS_PER_MULTIPROCESSOR)                    \
        psd_##name(const struct args arguments)                                                    \
    {                                                                                              \
        __shared__ float shared[shared_floats];                                                    \
        UNROLLED                                                                                   \
        for (int phase = 0; phase < (phases); phase++) {                                           \
            if (phase)                                                                             \
                __syncthreads();                                                                   \
            name##_body(&arguments, {blockIdx.x, threadIdx.x, phase, shared}, {BF16, LANES});      \
        }                                                                                          \
    }
KERNELS(X)
#undef X

/* Only the branches that the list allows are instantiated. */
#define VARIANT(name, formats, needed, is_bf16, lane_count)                                        \
    if constexpr (((formats) & (needed)) == (needed))                                              \
        if (format.bf16 == (is_bf16) && format.lanes == (lane_count))                              \
            return reinterpret_cast<const void *>(psd_##name<is_bf16, lane_count>);

#define X(name, args, formats, ...)                                                                \
    template <int FORMATS> static const void *find_##name(struct format format)                    \
    {                                                                                              \
        VARIANT(name, FORMATS, FORMATS_FLOAT, false, 1)                                            \
        VARIANT(name, FORMATS, FORMATS_WIDE, false, 4)                                             \
        VARIANT(name, FORMATS, FORMATS_BF16, true, 1)                                              \
        VARIANT(name, FORMATS, FORMATS_ALL, true, 8)                                               \
        return nullptr;                                                                            \
    }
KERNELS(X)
#undef X

const void *kernel_function(enum kernel kernel, struct format format)
{
    switch (kernel) {
#define X(name, args, formats, ...)                                                                \
    case KERNEL_##name:                                                                            \
        return find_##name<formats>(format);
        KERNELS(X)
#undef X
    }
    return nullptr;
}
