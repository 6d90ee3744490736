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
        uv_poll_t poll; /* a local connection before its greeting */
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
    bool blocked; /* until the kernel takes more */
    bool mute;    /* a write failed; reading tells the rest */
    bool moved;
    const char *failure; /* why it never connected */
    int dial_status;

    struct lookup *lookup;
    struct addrinfo *addresses, *untried;
    int greeting_fd;
};

struct lookup {
    uv_getaddrinfo_t request;
    struct socket *socket; /* NULL if that has closed */
};

struct socket *socket_create(struct net *net);

/* Gives the socket a stream whose handle the caller initialises. NULL when out of memory. */
struct stream *socket_new_stream(struct socket *socket);
void socket_drop_stream(struct socket *socket);

/* Takes `fd`, also on failure. Returns a libuv error code. */
int socket_open(struct socket *socket, int fd, bool tcp);

void socket_connected(struct socket *socket);

/* Reports the loss from net_leave(). `reason` is static. */
void socket_fail(struct socket *socket, const char *reason);

int socket_fd(const struct socket *socket);

/* In local.c. */
void local_dial(struct socket *self, const char *name, int shared_fd);

#endif
