/* What the files of proto/net share: a channel with the stream that carries it. */
#ifndef PSD_PROTO_NET_SOCKET_H
#define PSD_PROTO_NET_SOCKET_H

#include <netdb.h>
#include <sys/un.h>

#include "proto/net/net.h"

/* Allocated apart from its socket, since each address that is tried needs a new one. */
struct stream {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_tcp_t tcp;
        uv_pipe_t pipe;
        uv_poll_t poll;   /* a local connection before its greeting */
        uv_timer_t timer; /* while a name is looked up */
    };
    uv_connect_t connect;
    uv_write_t write;
    char nudge;
    struct socket *socket; /* NULL once it is closing */
};

struct socket {
    struct channel channel;
    struct net *net;
    struct socket *next, **link; /* in net->sockets */
    struct socket *next_due;
    struct stream *stream;
    bool due, postponed, connected, reading;
    bool yielded; /* its further frames wait for the next turn */
    bool blocked; /* until the kernel takes more */
    bool mute;    /* a write failed; reading tells the rest */
    bool moved;
    const char *failure; /* why it never connected */
    int dial_status;

    struct lookup *lookup;
    struct addrinfo *addresses, *untried;
    int greeting_fd;
};

struct socket *socket_create(struct net *net);

/* Gives the socket a stream whose handle the caller initialises. NULL when out of memory. Forks are
 * held from before a descriptor is made until the socket has it, and while such a handle is set up.
 */
struct stream *socket_new_stream(struct socket *socket);
void socket_drop_stream(struct socket *socket);

/* Takes `fd`, also on failure. Returns a libuv error code. */
int socket_open(struct socket *socket, int fd, bool tcp);

void socket_connected(struct socket *socket);

/* Reports the loss from net_leave(). `reason` is static. */
void socket_fail(struct socket *socket, const char *reason);

int socket_fd(const struct socket *socket);

/* In lookup.c. lookup_now() is getaddrinfo() for a stream, where an empty host is loopback, and
 * lookup_failure() words its result. lookup_begin() returns at once, and leads to
 * tcp_dial_addresses() or socket_fail(), unless the stream is dropped and lookup_end() called. */
int lookup_now(const char *host, uint16_t port, int flags, struct addrinfo **addresses);
const char *lookup_failure(int status);
void lookup_begin(struct socket *socket, const struct address *address);
void lookup_end(struct socket *socket);

/* In tcp.c. Takes the list, and tries each address in turn. */
void tcp_dial_addresses(struct socket *socket, struct addrinfo *addresses);

/* In local.c. */
void local_dial(struct socket *self, const char *name, int shared_fd);

#endif
