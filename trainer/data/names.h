/* The names of classes, in the order of their numbers. A name is any bytes but zero. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "proto/base/error.h"

/* Start from zeros. */
struct class_names {
    char **items;
    int count;
    bool numbers; /* nobody named the classes, so these are the labels as their files have them */
};

/* Appends a copy of at most `limit_bytes` of `name`. */
int class_names_add(struct class_names *names, const char *name, size_t limit_bytes,
                    struct error *error);
int class_names_add_number(struct class_names *names, int64_t label, struct error *error);

/* For each of `wanted`, its place in `names` or -1. A name that both have several times, as
 * ImageNet has "crane", takes its places in turn. Free the result, which is NULL on failure. */
int *class_names_find(const struct class_names *names, const struct class_names *wanted,
                      struct error *error);

/* Covers every name, and their order. */
uint32_t class_names_digest(const struct class_names *names);

/* Leaves it empty. */
void class_names_free(struct class_names *names);
