/* How much of the machine a process may compute on. */
#pragma once

/* The processors that it may run on, or fewer if its container is allowed less time. */
int usable_cores(void);
