/* Abstract Unix sockets between processes of one user. They exist only within one network
 * namespace, so reaching one proves that the peer is on this host. The dialler first sends one
 * byte, which may carry a sealed memfd for the listener to map. */
#ifndef PSD_PROTO_NET_LOCAL_H
#define PSD_PROTO_NET_LOCAL_H

#include "proto/net/socket.h"

/* Listens on an abstract socket with a random name, for processes of this user. A loop has at most
 * one such listener. */
int net_listen_locally(struct listener *listener, struct error *error);

/* For net_dial(). */
void local_dial(struct socket *self, const char *name, int shared_fd);

#endif
