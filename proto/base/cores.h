/* How much of the machine a process may compute on. */
#pragma once

/* The processors that it may run on, or fewer if its container is allowed less time. */
int usable_cores(void);

#define MAX_IO_THREADS 64 /* of a worker, however many cores there are */
