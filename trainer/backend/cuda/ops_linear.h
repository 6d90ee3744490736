/* OP_CONV through cuDNN and OP_DENSE through cuBLAS. Variables are float and in PyTorch's order, so
 * forward packs a copy for the library into `saved`, where backward finds it again. */
#pragma once

#include "trainer/backend/cuda/gpu_op.h"

gpu_op_prepare gpu_conv_prepare, gpu_dense_prepare;
gpu_op_pass gpu_conv_forward, gpu_conv_backward, gpu_dense_forward, gpu_dense_backward;
