/* Abstract Unix sockets between processes of one user. They exist only within one network
 * namespace, so reaching one proves that the peer is on this host. The dialler first sends one
 * byte, which may carry a sealed memfd for the listener to map. */
#pragma once

#include "proto/net/socket.h"

/* These two take a socket without a descriptor. The first returns a libuv error code. */
int local_listen(struct socket *self, const char *name);
void local_dial(struct socket *self, const char *name, int shared_fd);

/* For a socket that was accepted. False if its peer is another user. */
bool local_admit(struct socket *self);
