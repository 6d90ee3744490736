/* The `worker` program. Tests and benchmarks call it with other devices in place of CUDA's. */
#pragma once

#include "trainer/team/devices.h"

/* Returns the exit status. */
int worker_main(int argc, char **argv, gpu_source gpus);
