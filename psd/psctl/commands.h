/* The commands of psctl that act on a job, after console_survey(). Results go to stdout. */
#pragma once

#include "psd/psctl/console.h"

int command_checkpoint(struct console *console, struct error *error);
int command_export(struct console *console, const char *path, struct error *error);
void print_exported(struct point point, const char *path);

struct eviction {
    uint32_t worker;
    bool sent; /* by an earlier try */
    struct error name;
};

int command_evict(struct console *console, struct eviction *eviction, struct error *error);
int command_stop(struct console *console, struct error *error);
