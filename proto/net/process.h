/* What the shells need of their process: threads, a name and random bits. */
#pragma once

#include <pthread.h>

#include "proto/base/error.h"

/* Starts a thread that takes no signal, so that neither SIGPIPE nor the host program's signals
 * reach it. */
int net_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                     struct error *error);

/* "host pid 123", by which logs and psctl name this process. Under psrun, " rank 2" follows. */
void net_process_name(char *name, size_t size);

/* Random bits from the kernel. */
uint64_t net_entropy(void);
