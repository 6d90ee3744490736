/* Looking names up for sockets that dial. getaddrinfo() cannot be interrupted, so each call has a
 * thread that nobody joins: a resolver that hangs holds up neither the loop's end nor the process's
 * exit, as it would in libuv's pool. The thread touches only its `struct lookup`, which a timer of
 * the loop polls. */
#pragma once

#include "proto/net/socket.h"

/* getaddrinfo() for a stream, where an empty host is loopback, and words for its failure. */
int lookup_now(const char *host, uint16_t port, int flags, struct addrinfo **addresses);
const char *lookup_failure(int status);

/* Returns at once. Unless the socket is closed first, it then fails, or `found` takes the list. */
void lookup_begin(struct socket *socket, const struct address *address,
                  void (*found)(struct socket *socket, struct addrinfo *addresses));
