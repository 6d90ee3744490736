/* Log lines go to a sink that the owner chooses, so that library code never prints. */
#pragma once

#include "proto/base/util.h"

/* The numbers are those of LW_LOG_*. */
enum log_level {
    LOG_ERROR,
    LOG_WARNING,
    LOG_INFO,
    LOG_DEBUG,
};

struct log {
    /* Gets one line without its newline, on any thread. NULL discards it. */
    void (*sink)(void *context, int level, const char *line);
    void *context;
    enum log_level level; /* the most talkative level that is kept */
};

/* Control characters become '?', so that a peer's text cannot forge a line. */
void log_line(const struct log *log, enum log_level level, const char *format, ...)
    PRINTF_LIKE(3, 4);

#define log_error(log, ...) log_line(log, LOG_ERROR, __VA_ARGS__)
#define log_warning(log, ...) log_line(log, LOG_WARNING, __VA_ARGS__)
#define log_info(log, ...) log_line(log, LOG_INFO, __VA_ARGS__)
#define log_debug(log, ...) log_line(log, LOG_DEBUG, __VA_ARGS__)

/* The sink of our programs: one write to stderr for each line. `context` is the program's name. */
void log_to_stderr(void *context, int level, const char *line);

/* "error", "warning", "info" and "debug", then NULL. */
extern const char *const log_level_names[];
