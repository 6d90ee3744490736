/* The worker's two streams: results on stdout, the log on stderr, and below both, when stderr is a
 * terminal, one progress line that is redrawn in place. Any thread may call. */
#pragma once

#include "proto/base/util.h"

/* Writes one line of results and flushes it. */
void console_print(const char *format, ...) PRINTF_LIKE(1, 2);

/* A sink for `struct log` and for libworker. `context` is the program's name. */
void console_log(void *context, int level, const char *line);

/* Shows `label`, the share done, and the time left unless that is negative. Cheap enough to call at
 * every step. */
void console_progress(const char *label, double fraction, double seconds_left);

void console_end_progress(void);
