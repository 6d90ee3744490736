/* Addresses as people type them: host:port, [v6]:port, :port, and @name for a local socket. */
#pragma once

#include <stdbool.h>

#include "proto/base/error.h"

#define ADDRESS_BYTES 272

struct address {
    char text[ADDRESS_BYTES]; /* as typed, without the spaces around it */
    char host[ADDRESS_BYTES]; /* empty for :port; the name of a local socket */
    uint16_t port;
    bool local;
};

/* Port 0 is allowed, for listening. */
int address_parse(struct address *address, const char *text, struct error *error);

/* An address that came from `peer`. A loopback one means the sender's host, so it gets the peer's,
 * unless that is this one. Returns `text` or `room`. */
const char *address_seen_from(const char *text, const char *peer, char room[ADDRESS_BYTES]);

/* A list of shards, separated by commas. The caller frees the result. */
struct address *address_parse_list(const char *text, uint32_t *count, struct error *error);
