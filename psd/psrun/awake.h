/* The clock of all psrun's deadlines. It stops while the process is frozen or waits for a reader of
 * its output, so that such time is nobody else's silence. */
#pragma once

#include "proto/channel.h"

/* Never 0. It keeps time only if it is read several times a second. */
uint64_t awake_ms(void);

/* How long nothing has come in. *heard_ms is the caller's, for this channel, and starts as 0. */
uint64_t awake_silence_ms(struct channel *channel, uint64_t *heard_ms);
