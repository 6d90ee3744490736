/* The entries of the table that are the same for all devices in the host's own memory. */
#pragma once

#include "proto/base/error.h"
#include "trainer/backend/backend.h"

int host_count_devices(struct error *error);
bool host_reach(struct device *device, struct device *peer);
size_t host_available_bytes(struct device *device);
void *host_allocate(struct device *device, size_t bytes, struct error *error);
void host_free(struct device *device, void *memory);
int host_pin(struct device *device, void *memory, size_t bytes, struct error *error);
void host_unpin(struct device *device, void *memory);

/* calloc() with an error. */
void *host_zeroed(size_t bytes, struct error *error);
