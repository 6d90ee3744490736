/* psctl status --watch: a frame every second, until a signal or the end of its pipe. */
#pragma once

#include "psd/psctl/console.h"

/* Needs only console_init(), and rides out lost shards. */
int watch_run(struct console *console, bool json, struct error *error);
