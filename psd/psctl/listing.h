/* psctl jobs. */
#ifndef PSD_PSCTL_LISTING_H
#define PSD_PSCTL_LISTING_H

#include "psd/psctl/console.h"

/* After console_survey(): shows what the shards that can be reached know, and then fails if any
 * cannot. */
int listing_show(const struct console *console, bool json, struct error *error);

#endif
