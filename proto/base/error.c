#include "proto/base/error.h"

#include <stdio.h>
#include <string.h>

void error_format_list(struct error *error, const char *format, va_list arguments)
{
    struct error fresh; /* the arguments may point into *error */
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    memcpy(error->text, fresh.text, strlen(fresh.text) + 1);
}

void error_format(struct error *error, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    error_format_list(error, format, arguments);
    va_end(arguments);
}

void error_prepend(struct error *error, const char *format, ...)
{
    struct error context;
    va_list arguments;
    va_start(arguments, format);
    error_format_list(&context, format, arguments);
    va_end(arguments);
    error_format(error, "%s: %s", context.text, error->text);
}
