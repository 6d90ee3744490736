/* A shard inside the worker's process, for a job without servers. It runs psd's own code on threads
 * of its own, and only this user on this host can reach it. */
#pragma once

#include "proto/base/error.h"
#include "proto/base/log.h"
#include "proto/handshake.h"

struct embedded;

/* `secret` may be NULL, and outlives the shard. */
struct embedded *embedded_start(const struct log *log, struct secret *secret, struct error *error);
const char *embedded_address(const struct embedded *embedded);

/* `embedded` may be NULL. */
void embedded_stop(struct embedded *embedded);
