/* The one thing that psrun needs of Open MPI: a text from task 0 to all tasks. libpmix is loaded
 * only now, so nobody else has to install it. */
#ifndef PSD_PSRUN_PMIX_H
#define PSD_PSRUN_PMIX_H

#include "proto/base/error.h"

/* Every task calls it once. It leaves task 0's `text` in that of the others, and no thread. */
int pmix_broadcast(char *text, size_t size, struct error *error);

#endif
