/* An event loop that moves the bytes of channels over TCP and local sockets. Everything in
 * proto/net runs on the loop's thread, and with its lock held if it has one. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>
#include <uv.h>

#include "proto/base/forks.h"
#include "proto/net/carrier.h"
#include "proto/net/convoy.h"

struct net {
    uv_loop_t loop;

    /* Optional. The lock guards the core, and is not held during reads, writes and encryption.
     * `settled` runs after each event's frames have been handled. */
    pthread_mutex_t *lock;
    void (*settled)(struct net *net);

    /* Needed where several loops share a lock, and so a core: a handle of this loop whose callback
     * calls net_enter() and net_leave(). */
    uv_async_t *wake;

    /* Optional, for the sockets that are made from now on. Output that lies in this file is not
     * copied: the kernel sends its very pages, so they must not change until the peer has read
     * them, even after the channel has closed. */
    struct mapped_file {
        int fd;
        size_t offset; /* of `base` in the file */
        const uint8_t *base;
        size_t size;
    } lendable;

    struct convoy *convoy; /* for net_keep_abreast(). Loops that share a lock may share it */

    uint64_t bytes_sent, bytes_received;

    bool entered;
    uv_idle_t later;
    uv_timer_t path_timer, convoy_timer;
    uint64_t timed_round;
    LIST_HEAD(, socket) sockets;
    STAILQ_HEAD(, socket) due;
    size_t write_budget_bytes;
    uint32_t running_lookups;
    struct fork_guard guard;
};

/* Until net_free(), a forked child closes the loop's descriptors. */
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

/* Has another loop with the same lock take the channel over, once that is connected and one read or
 * write has moved `least_bytes`. It stays the same channel. */
void net_hand_over(struct channel *channel, struct net *heir, size_t least_bytes);

/* Puts the channel into its loop's convoy, for as long as it has TCP to another host. */
void net_keep_abreast(struct channel *channel);

/* ---- For the files of proto/net, which connect sockets */

struct socket {
    struct channel channel;
    struct net *net;
    LIST_ENTRY(socket) in_net;
    STAILQ_ENTRY(socket) in_due;

    int fd;          /* or -1 */
    uv_poll_t *poll; /* of that, and allocated apart, since libuv keeps it a little longer */
    int events;      /* that are polled for */
    void (*prepare)(struct socket *socket); /* gets them, if it carries no frames yet */

    struct carrier *carrier; /* or NULL. Once it has a `line`, `fd` only tells of its news */

    pthread_mutex_t moving; /* held in place of the net's lock */
    struct mapped_file lendable;
    struct net *heir;
    size_t heir_bytes, most_bytes; /* of one read or write: what the heir waits for, and so far */

    bool due, postponed, connected, reading;
    bool local;   /* and not TCP */
    bool yielded; /* its further frames wait for the next turn */
    bool blocked; /* until the kernel takes more */
    bool mute;    /* a write failed; reading tells the rest */
    bool moved;
    bool keeps_abreast;
    const char *failure; /* why it never connected */
    int dial_status;
    struct path path;
    struct convoy_member in_convoy;

    struct lookup *lookup;
    void (*end_lookup)(struct socket *socket); /* set with `lookup` */
    struct addrinfo *addresses, *untried;
};

/* NULL when out of memory. channel_close() frees it. */
struct socket *socket_create(struct net *net);

/* The same with a descriptor, which it takes also on failure. Forks are held since that was made.
 */
struct socket *socket_of(struct net *net, int fd);

/* Replaces its descriptor with a new one. Returns a libuv error code. */
int socket_renew(struct socket *self, int family);

/* Takes this descriptor, which may be a libuv error code, in place of its own. Forks are held since
 * that was made. Returns such a code. */
int socket_replace_fd(struct socket *socket, int fd);

/* Writes as much of its output as the kernel takes, and asks no handler for more. */
void socket_flush(struct socket *socket);

/* Calls `prepare`, between net_enter() and net_leave(), whenever one of these UV_ events holds. */
void socket_await(struct socket *socket, int events, void (*prepare)(struct socket *socket));

/* It carries frames from now on. */
void socket_connected(struct socket *socket);

/* Reports the loss from net_leave(). `reason` is static. */
void socket_fail(struct socket *socket, const char *reason);

/* The result of a system call, or its failure as a libuv error code. */
static inline int or_errno(int result)
{
    return result < 0 ? -errno : result;
}
