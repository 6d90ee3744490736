/* Making, reading and showing the fields of a status. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <wchar.h>

#include "proto/base/error.h"
#include "proto/base/text.h"

/* A peer's text may be any bytes, and must neither break JSON nor steer a terminal. */
static inline json_t *text_of(const char *bytes)
{
    struct error copy;
    error_format(&copy, "%s", bytes);
    text_clean(copy.text);
    return json_string(copy.text);
}

static inline json_t *text_or_null(const char *bytes)
{
    return *bytes ? text_of(bytes) : json_null();
}

static inline json_t *number_or_null(uint64_t number, bool known)
{
    return known ? json_integer((json_int_t)number) : json_null();
}

/* What is missing or null reads as 0, NULL or false. */

static inline json_int_t integer_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

static inline const char *string_at(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static inline double real_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static inline bool true_at(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

static inline bool known_at(const json_t *object, const char *key)
{
    return json_is_number(json_object_get(object, key));
}

static inline void raise_real(json_t *object, const char *key, double value)
{
    if (value > real_at(object, key) || !known_at(object, key))
        json_object_set_new(object, key, json_real(value));
}

static inline void append_duration(struct error *line, double seconds)
{
    if (seconds < 100)
        error_append(line, "%.0f s", seconds);
    else if (seconds < 100 * 60)
        error_append(line, "%.0f min", seconds / 60);
    else if (seconds < 48 * 3600)
        error_append(line, "%.1f h", seconds / 3600);
    else
        error_append(line, "%.0f days", seconds / 86400);
}

/* That a text of a status takes on a terminal. */
static inline int columns_of(const char *text)
{
    wchar_t wide[sizeof(struct error)];
    size_t count = mbsrtowcs(wide, &text, COUNT_OF(wide), &(mbstate_t){0});
    int columns = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return columns >= 0 ? columns : (int)(count == (size_t)-1 ? 0 : count);
}
