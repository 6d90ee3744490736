/* The commands of psctl that take a shard out of its set. Results go to stdout. */
#pragma once

#include "psd/psctl/console.h"

/* Returns once the shard at that address has handed over what it has, and left. */
int drain_member(struct console *console, const char *address, struct error *error);

/* Gives the set the operator's word that psd is not running there. */
int drain_lost(struct console *console, const char *address, struct error *error);
