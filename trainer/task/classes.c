#include "trainer/task/classes.h"

#include "proto/base/text.h"

#include <inttypes.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static json_t *name_to_json(const char *name, bool is_number)
{
    json_t *value = is_number ? json_integer(strtol(name, NULL, 10)) : json_string(name);
    if (value)
        return value;
    json_t *bytes = json_array();
    for (; *name; name++) {
        if (json_array_append_new(bytes, json_integer((unsigned char)*name)) < 0) {
            json_decref(bytes);
            return NULL;
        }
    }
    return bytes;
}

char *classes_to_text(const struct class_names *names)
{
    json_t *list = json_array();
    int result = 0;
    for (int i = 0; result == 0 && i < names->count; i++)
        result = json_array_append_new(list, name_to_json(names->items[i], names->numbers));
    char *text = result == 0 ? json_dumps(list, JSON_COMPACT) : NULL;
    json_decref(list);
    return text;
}

static bool add_from_json(struct class_names *names, const json_t *value)
{
    struct error ignored;
    if (json_is_integer(value) != names->numbers)
        return false;
    if (names->numbers)
        return class_names_add_number(names, json_integer_value(value), &ignored) == 0;
    if (json_is_string(value))
        return class_names_add(names, json_string_value(value), SIZE_MAX, &ignored) == 0;
    size_t length = json_array_size(value);
    char *name = length > 0 ? malloc(length) : NULL;
    bool valid = name;
    for (size_t i = 0; valid && i < length; i++) {
        json_int_t byte = json_integer_value(json_array_get(value, i));
        valid = byte > 0 && byte <= UCHAR_MAX;
        name[i] = (char)byte;
    }
    valid = valid && class_names_add(names, name, length, &ignored) == 0;
    free(name);
    return valid;
}

bool classes_from_text(const char *text, struct class_names *names)
{
    json_t *list = json_loads(text, 0, NULL);
    *names = (struct class_names){.numbers = json_is_integer(json_array_get(list, 0))};
    bool valid = json_array_size(list) > 0;
    for (size_t i = 0; valid && i < json_array_size(list); i++)
        valid = add_from_json(names, json_array_get(list, i));
    json_decref(list);
    if (!valid)
        class_names_free(names);
    return valid;
}

static bool are_words(const struct class_names *names)
{
    return names->count > 0 && !names->numbers;
}

struct shown {
    char text[128];
};

/* A name as a message may have it. */
static struct shown show(const struct class_names *names, int index)
{
    struct shown name;
    snprintf(name.text, sizeof name.text, "%s", names->items[index]);
    text_clean(name.text);
    return name;
}

/* For a head and data of as many classes. Warns where their names leave any doubt. */
static void assume_positions(const struct saved_head *head, const struct class_names *data,
                             const struct log *log)
{
    const struct class_names *saved = &head->names;
    struct shown first = show(data, 0), last = show(data, data->count - 1);
    if (saved->count == 0 && are_words(data))
        log_warning(log,
                    "%s has no class names; assuming that its %d classes are the data's, in order "
                    "from '%s' to '%s'",
                    head->path, data->count, first.text, last.text);
    else if (saved->count > 0 &&
             (saved->numbers != data->numbers || strcmp(saved->items[0], data->items[0]) != 0))
        log_warning(log,
                    "assuming that the classes '%s' to '%s' of %s are the data's '%s' to '%s', in "
                    "that order",
                    show(saved, 0).text, show(saved, saved->count - 1).text, head->path, first.text,
                    last.text);
}

static void forget(int **places)
{
    free(*places);
    *places = NULL;
}

int classes_match_to_score(const struct saved_head *head, const struct dataset *dataset,
                           enum data_split split, const struct log *log, int **places,
                           struct error *error)
{
    const struct class_names *saved = &head->names, *data = &dataset_info(dataset)->class_names;
    *places = class_names_find(saved, data, error);
    if (!*places)
        return -1;
    int lacking = dataset_class_without_place(dataset, split, *places);
    bool as_many = head->classes == data->count;
    /* Two editions of one set may count from 0 and from 1. */
    if (lacking < 0 && !(as_many && saved->numbers && data->numbers)) {
        if (!as_many)
            log_info(log, "scoring the data's %d classes among the model's %d", data->count,
                     saved->count);
        return 0;
    }
    if (as_many && !(are_words(saved) && are_words(data))) {
        forget(places);
        assume_positions(head, data, log);
        return 0;
    }
    if (saved->count == 0)
        return error_set(error,
                         "%s is for %" PRId64 " classes and the data has %d, and it has no class "
                         "names to match them by. Evaluate on data with all of its classes",
                         head->path, head->classes, data->count);
    return error_set(error,
                     "%s has no class '%s': its %d classes run from '%s' to '%s'. Rename or remove "
                     "that class of the data, or evaluate a model that was trained on it",
                     head->path, show(data, lacking).text, saved->count, show(saved, 0).text,
                     show(saved, saved->count - 1).text);
}

int classes_match_to_train(const struct saved_head *head, const struct class_names *data,
                           const struct log *log, int **places, struct error *error)
{
    const struct class_names *saved = &head->names;
    *places = class_names_find(saved, data, error);
    if (!*places)
        return -1;
    int kept = 0;
    for (int i = 0; i < data->count; i++)
        kept += (*places)[i] >= 0;
    bool as_many = head->classes == data->count;
    if (as_many && kept == data->count)
        return 0;
    if (are_words(saved) && are_words(data)) {
        log_info(log, "of the classes of %s, the head keeps %d and drops %d; %d start afresh",
                 head->path, kept, saved->count - kept, data->count - kept);
        return 0;
    }
    forget(places);
    if (as_many)
        assume_positions(head, data, log);
    return 0;
}
