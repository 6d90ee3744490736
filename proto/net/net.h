/* The libuv shell around channels: dialling and listening. With socket.h, which has the loop, and
 * process.h, this is all that a program needs of proto/net. */
#pragma once

#include "proto/address.h"
#include "proto/base/log.h"
#include "proto/net/process.h"
#include "proto/net/socket.h"

/* Returns a channel at once, or NULL when out of memory. The name is looked up anew, and each of
 * its addresses is tried; failure is a loss of the channel. A local socket is only used if its
 * listener is the same user, who then gets `shared_fd`, unless that is -1. */
struct channel *net_dial(struct net *net, const struct address *address, int shared_fd);

/* Blocks until the name in `address` leads to this host, or for about `patience_ms`: a name server
 * may learn of a new host only after it has started. Returns at once if there is no name. */
void net_await_own_name(const struct address *address, uint32_t patience_ms, const struct log *log);

/* As in Member. Zeros where the kernel does not tell. */
void net_identify_host(uint64_t *machine, uint64_t *network);

/* The caller sets the first two, and keeps it until net_free(). */
struct listener {
    struct net *net;
    void (*accepted)(struct listener *listener, struct channel *channel);
    char address[ADDRESS_BYTES]; /* that it listens on */
    bool loopback;
    struct socket *door;
    uv_timer_t pause;
};

int net_listen(struct listener *listener, const struct address *address, struct error *error);

/* On a local socket with a random name, for processes of this user. */
int net_listen_locally(struct listener *listener, struct error *error);

/* For connections that are no channels: returns a listening socket, and fills in only `address` and
 * `loopback`. An error names `flag` as the way to another address. */
int net_bind(const struct address *address, const char *flag, struct listener *listener,
             struct error *error);
