/* Streams, events, pinned copies and sums between two devices, as the update methods use them. */
#pragma once

#include "trainer/backend/backend.h"

#include <stdio.h>

/* The second device is number `peer_index`. Writes one line, and returns 0 or 1. */
int stream_case_run(const struct backend *backend, const struct device_options *options,
                    int peer_index, FILE *report);
