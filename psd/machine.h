/* What psd may use of this machine, or of its container. */
#pragma once

#include <stdint.h>

/* The machine's memory, or the lowest limit of this process's control groups. */
uint64_t machine_memory_bytes(void);

/* Raises the limit of open files as far as an ordinary user can. */
void machine_raise_file_limit(void);
