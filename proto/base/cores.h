/* How much of the machine a process may compute on. */
#ifndef PSD_BASE_CORES_H
#define PSD_BASE_CORES_H

/* The processors that it may run on, or fewer if its container is allowed less time. */
int usable_cores(void);

#endif
