/* The libuv shell around channels: an event loop that moves their bytes over TCP and local sockets.
 * Everything here runs on the loop's thread, and with its lock held if it has one. */
#ifndef PSD_PROTO_NET_H
#define PSD_PROTO_NET_H

#include <pthread.h>
#include <uv.h>

#include "proto/address.h"
#include "proto/base/forks.h"
#include "proto/base/log.h"
#include "proto/channel.h"

struct socket;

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

/* Returns a channel at once, or NULL when out of memory. The name is looked up anew, and each of
 * its addresses is tried; failure is a loss of the channel. A local socket is only used if its
 * listener is the same user, who then gets `shared_fd`, unless that is -1. */
struct channel *net_dial(struct net *net, const struct address *address, int shared_fd);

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

/* Blocks until the name in `address` leads to this host, or for about `patience_ms`: a name server
 * may learn of a new host only after it has started. Returns at once if there is no name. */
void net_await_own_name(const struct address *address, uint32_t patience_ms, const struct log *log);

/* The caller sets `net` and `accepted`, and keeps the listener until net_free(). */
int net_listen(struct listener *listener, const struct address *address, struct error *error);

/* For connections that are no channels: returns a listening socket, and fills in only `address` and
 * `loopback`. An error names `flag` as the way to another address. */
int net_bind(const struct address *address, const char *flag, struct listener *listener,
             struct error *error);

/* Listens on an abstract socket with a random name, for processes of this user. A loop has at most
 * one such listener. */
int net_listen_locally(struct listener *listener, struct error *error);

/* Starts a thread that takes no signal, so that neither SIGPIPE nor the host program's signals
 * reach it. */
int net_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                     struct error *error);

/* "host pid 123", by which logs and psctl name this process. Under psrun, " rank 2" follows. */
void net_process_name(char *name, size_t size);

/* Random bits from the kernel. */
uint64_t net_entropy(void);

#endif
