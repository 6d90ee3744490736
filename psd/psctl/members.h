/* The `set` of a status: its members, who holds which part, and what is amiss. */
#pragma once

#include <jansson.h>

#include "psd/psctl/roll.h"

/* The roll has a charter. `job` is the one whose parts the members are listed with. */
json_t *members_describe(const struct roll *roll, const char *job);

/* Gives `put` a line about the set, and one for each thing that the operator should know. */
void members_summarize(const json_t *set, void (*put)(void *context, const char *line),
                       void *context);

void members_print(const json_t *set);
