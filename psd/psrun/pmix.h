/* What psrun needs of Open MPI: values that one task publishes and another reads. libpmix is loaded
 * only now, so nobody else has to install it. Values may cross the network in the clear. */
#pragma once

#include "proto/base/error.h"

int pmix_open(struct error *error);

/* Others can read it after the next pmix_meet(). A task publishes before one meeting only. */
int pmix_publish(const char *name, const void *bytes, size_t size, struct error *error);

/* Blocks until every task has called it. */
int pmix_meet(struct error *error);

/* The value must have exactly that size. */
int pmix_read(int task, const char *name, void *bytes, size_t size, struct error *error);

/* Leaves no thread. */
void pmix_close(void);
