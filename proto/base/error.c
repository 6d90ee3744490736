#include "proto/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_format(struct error *error, const char *format, ...)
{
    struct error fresh; /* the arguments may point into *error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.text, sizeof fresh.text, format, arguments);
    va_end(arguments);
    memcpy(error->text, fresh.text, strlen(fresh.text) + 1);
}

void error_prepend(struct error *error, const char *format, ...)
{
    struct error context;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context.text, sizeof context.text, format, arguments);
    va_end(arguments);
    error_format(error, "%s: %s", context.text, error->text);
}
