/* A fixed set of threads that all run one function at a time. Member 0 is the caller, and each
 * other member is always the same thread, which matters to OpenMP and to caches. */
#pragma once

#include "proto/base/error.h"

struct crew;

typedef int (*crew_work)(void *context, int member, struct error *error);

struct crew *crew_create(int size, struct error *error);
void crew_destroy(struct crew *crew); /* accepts NULL */

/* Returns when every member has, with the error of the first that failed. */
int crew_run(struct crew *crew, crew_work work, void *context, struct error *error);
