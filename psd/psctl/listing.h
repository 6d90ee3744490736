/* psctl jobs. */
#pragma once

#include "psd/psctl/console.h"

/* After console_survey(): shows what the shards that can be reached know, and then fails if any
 * cannot. */
int listing_show(const struct console *console, bool json, struct error *error);
