/* A function that can fail returns -1 or NULL, and leaves one sentence in the caller's
 * `struct error`. The sentence names the cause and, where there is one, the next step. */
#pragma once

#include <stdarg.h>

#include "proto/base/util.h"

struct error {
    char text[768];
};

void error_format(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);
void error_format_list(struct error *error, const char *format, va_list arguments)
    PRINTF_LIKE(2, 0);
void error_prepend(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Goes on with the sentence. */
#define error_append(error, format, ...)                                                           \
    error_format(error, "%s" format, (error)->text, __VA_ARGS__)

/* Sets the sentence and yields -1: `return error_set(error, "...")`. */
#define error_set(...) (error_format(__VA_ARGS__), -1)

/* Puts "context: " before the sentence and yields -1. */
#define error_wrap(...) (error_prepend(__VA_ARGS__), -1)
