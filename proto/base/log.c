#include "proto/base/log.h"

#include <stdarg.h>
#include <stdio.h>

const char *const log_level_names[] = {"error", "warning", "info", "debug", NULL};

void log_line(const struct log *log, enum log_level level, const char *format, ...)
{
    if (!log->sink || level > log->level)
        return;
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *c = line; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == 0x7F)
            *c = '?';
    }
    log->sink(log->context, (int)level, line);
}

void log_to_stderr(void *context, int level, const char *line)
{
    static const char *const labels[] = {"error: ", "warning: ", "", "debug: "};
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    localtime_r(&now.tv_sec, &local);
    fprintf(stderr, "%02d:%02d:%02d.%03ld %s: %s%s\n", local.tm_hour, local.tm_min, local.tm_sec,
            now.tv_nsec / 1000000, (const char *)context, labels[level], line);
}
