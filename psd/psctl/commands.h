/* What psctl does with an open console. Results go to stdout. */
#ifndef PSD_PSCTL_COMMANDS_H
#define PSD_PSCTL_COMMANDS_H

#include "psd/psctl/console.h"

/* Shows what the shards that can be reached know, and then fails if any cannot. */
int command_status(struct console *console, bool json, struct error *error);

/* The same every second, with rates. Needs only console_init(), and rides out lost shards. */
int command_watch(struct console *console, bool json, struct error *error);

int command_checkpoint(struct console *console, struct error *error);
int command_export(struct console *console, const char *path, struct error *error);
void print_exported(struct point point, const char *path);
int command_evict(struct console *console, uint32_t worker, struct error *error);
int command_stop(struct console *console, struct error *error);

#endif
