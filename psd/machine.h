/* What psd may use of this machine, or of its container. */
#ifndef PSD_MACHINE_H
#define PSD_MACHINE_H

#include <stdint.h>

/* The machine's memory, or the lowest limit of this process's control groups. */
uint64_t machine_memory_bytes(void);

/* Raises the limit of open files as far as an ordinary user can. */
void machine_raise_file_limit(void);

#endif
