/* An event loop that moves the bytes of channels over TCP and local sockets. Everything in
 * proto/net runs on the loop's thread, and with its lock held if it has one. */
#ifndef PSD_PROTO_NET_SOCKET_H
#define PSD_PROTO_NET_SOCKET_H

#include <pthread.h>
#include <uv.h>

#include "proto/base/forks.h"
#include "proto/channel.h"

struct net {
    uv_loop_t loop;

    /* Optional. The lock guards the core, and is not held during reads, writes and encryption.
     * `settled` runs after each event's frames have been handled. */
    pthread_mutex_t *lock;
    void (*settled)(struct net *net);

    /* Optional. Output that lies in this file is not copied: the kernel sends its very pages, so
     * they must not change until the peer has read them, even after the channel has closed. */
    struct mapped_file {
        int fd;
        size_t offset; /* of `base` in the file */
        const uint8_t *base;
        size_t size;
    } lendable;

    uint64_t bytes_sent, bytes_received;

    uv_idle_t later;
    struct socket *sockets;
    struct socket *first_due, *last_due;
    size_t write_budget_bytes;
    uint32_t running_lookups;
    struct fork_guard guard;
    int local_listener_fd;
};

/* Until net_free(), a forked child closes the loop's descriptors, but for a TCP listener. */
int net_init(struct net *net, struct error *error);

/* Every callback of the loop that calls a core does so between these two. net_leave() then handles
 * frames and sends output until nothing is left to do. */
void net_enter(struct net *net);
void net_leave(struct net *net);

/* From within a core's call that takes long: sends what is queued, and calls no handler. */
void net_flush(struct net *net);

/* Closes the sockets without telling their handlers, and every other handle of the loop, so that
 * uv_run() returns. Call net_free() after that. */
void net_stop(struct net *net);
void net_free(struct net *net);

/* Moves the connection of `from` to a new channel on `net`, from that loop's thread while the other
 * loop waits. The caller then closes `from`. NULL when out of memory or descriptors. */
struct channel *net_move(struct net *net, struct channel *from);

struct listener {
    struct net *net;
    void (*accepted)(struct listener *listener, struct channel *channel);
    char address[ADDRESS_BYTES]; /* that it listens on */
    bool loopback;
    union {
        uv_tcp_t tcp;
        uv_poll_t poll;
    };
    uv_timer_t pause;
};

/* ---- For the files of proto/net, which connect sockets */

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
    void (*end_lookup)(struct socket *socket); /* set with `lookup` */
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

#endif
