/* Chooses among cuDNN's plans by running them, keeps the choice for equal problems, and runs it. */
#pragma once

#include "trainer/backend/cuda/device.h"

/* Frees what convolution_prepare() has made for this GPU. */
void convolutions_free(struct gpu *gpu);
