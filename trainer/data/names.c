#include "trainer/data/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "trainer/data/files.h"

int class_names_add(struct class_names *names, const char *name, size_t limit_bytes,
                    struct error *error)
{
    char **items = array_extend(names->items, names->count, sizeof *items, error);
    if (!items)
        return -1;
    names->items = items;
    items[names->count] = strndup(name, limit_bytes);
    if (!items[names->count])
        return error_set(error, "out of memory");
    names->count++;
    return 0;
}

int class_names_add_number(struct class_names *names, int64_t label, struct error *error)
{
    char name[24];
    snprintf(name, sizeof name, "%" PRId64, label);
    names->numbers = true;
    return class_names_add(names, name, sizeof name, error);
}

struct ranked {
    const char *name;
    int place;
};

static int by_name_then_place(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : a->place - b->place;
}

static struct ranked *sorted(const struct class_names *names)
{
    struct ranked *list = calloc((size_t)names->count + 1, sizeof *list);
    if (!list)
        return NULL;
    for (int i = 0; i < names->count; i++)
        list[i] = (struct ranked){names->items[i], i};
    qsort(list, names->count, sizeof *list, by_name_then_place);
    return list;
}

int *class_names_find(const struct class_names *names, const struct class_names *wanted,
                      struct error *error)
{
    struct ranked *have = sorted(names), *want = sorted(wanted);
    int *places = have && want ? calloc((size_t)wanted->count + 1, sizeof *places) : NULL;
    if (!places)
        error_format(error, "out of memory");
    for (int i = 0, at = 0; places && i < wanted->count; i++) {
        while (at < names->count && strcmp(have[at].name, want[i].name) < 0)
            at++;
        bool found = at < names->count && strcmp(have[at].name, want[i].name) == 0;
        places[want[i].place] = found ? have[at++].place : -1;
    }
    free(have);
    free(want);
    return places;
}

uint32_t class_names_digest(const struct class_names *names)
{
    uint64_t digest = 0;
    for (int i = 0; i < names->count; i++)
        digest = XXH3_64bits_withSeed(names->items[i], strlen(names->items[i]), digest);
    return (uint32_t)digest;
}

void class_names_free(struct class_names *names)
{
    for (int i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (struct class_names){0};
}
