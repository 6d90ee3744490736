/* The libuv shell around channels: dialling and listening. With socket.h, which has the loop,
 * local.h and process.h, this is all that a program needs of proto/net. */
#ifndef PSD_PROTO_NET_H
#define PSD_PROTO_NET_H

#include "proto/address.h"
#include "proto/base/log.h"
#include "proto/net/local.h"
#include "proto/net/process.h"

/* Returns a channel at once, or NULL when out of memory. The name is looked up anew, and each of
 * its addresses is tried; failure is a loss of the channel. A local socket is only used if its
 * listener is the same user, who then gets `shared_fd`, unless that is -1. */
struct channel *net_dial(struct net *net, const struct address *address, int shared_fd);

/* Blocks until the name in `address` leads to this host, or for about `patience_ms`: a name server
 * may learn of a new host only after it has started. Returns at once if there is no name. */
void net_await_own_name(const struct address *address, uint32_t patience_ms, const struct log *log);

/* The caller sets `net` and `accepted`, and keeps the listener until net_free(). */
int net_listen(struct listener *listener, const struct address *address, struct error *error);

/* For connections that are no channels: returns a listening socket, and fills in only `address` and
 * `loopback`. An error names `flag` as the way to another address. */
int net_bind(const struct address *address, const char *flag, struct listener *listener,
             struct error *error);

#endif
