/* Compute threads. They are OpenMP's, so that oneDNN and our own loops share one team. */
#pragma once

#include <stddef.h>

/* Sets the size of the calling thread's team for oneDNN. */
void threads_use(int threads);

/* Runs tasks 0 to count - 1, each on whichever thread is free; `thread` is below `threads`. */
void threads_run(int threads, size_t count,
                 void (*task)(const void *context, size_t index, int thread), const void *context);
