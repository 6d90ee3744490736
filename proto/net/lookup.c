#include "proto/net/lookup.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "proto/net/process.h"

#define MAX_RUNNING_LOOKUPS 64 /* for each loop; others wait their turn */
#define QUICK_POLL_MS 1
#define QUICK_FOR_MS 100
#define SLOW_POLL_MS 20

/* As long as the C library takes to give up on three name servers. */
#define PATIENCE_MS 30000

struct lookup {
    uv_timer_t timer; /* whose data is the socket */
    struct address address;
    void (*found)(struct socket *socket, struct addrinfo *addresses);
    uint64_t since_ms;
    bool started;

    atomic_int holders; /* the timer, and the thread until it has set the two results */
    int status;
    struct addrinfo *addresses;
};

int lookup_now(const char *host, uint16_t port, int flags, struct addrinfo **addresses)
{
    char digits[8];
    snprintf(digits, sizeof digits, "%u", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags};
    return getaddrinfo(*host ? host : NULL, digits, &hints, addresses);
}

const char *lookup_failure(int status)
{
    return status == EAI_AGAIN ? "its name does not resolve, since no name server answers"
                               : "its name does not resolve";
}

static void let_go(struct lookup *lookup)
{
    if (atomic_fetch_sub(&lookup->holders, 1) > 1)
        return;
    uv_freeaddrinfo(lookup->addresses);
    free(lookup);
}

static void *look_up(void *argument)
{
    struct lookup *lookup = argument;
    lookup->status = lookup_now(lookup->address.host, lookup->address.port, 0, &lookup->addresses);
    let_go(lookup);
    return NULL;
}

/* If no thread can be had, the next poll tries again. */
static void start_thread(struct lookup *lookup, struct net *net)
{
    pthread_t thread;
    struct error ignored;
    if (lookup->started || net->running_lookups == MAX_RUNNING_LOOKUPS)
        return;
    lookup->holders = 2;
    if (net_thread_start(&thread, "psd-lookup", look_up, lookup, &ignored) < 0) {
        lookup->holders = 1;
        return;
    }
    pthread_detach(thread);
    lookup->started = true;
    net->running_lookups++;
}

static void on_closed(uv_handle_t *timer)
{
    let_go(CONTAINER_OF(timer, struct lookup, timer));
}

static void end_lookup(struct socket *socket)
{
    socket->net->running_lookups -= socket->lookup->started;
    uv_close((uv_handle_t *)&socket->lookup->timer, on_closed);
    socket->lookup = NULL;
}

static void on_poll(uv_timer_t *timer)
{
    struct socket *socket = timer->data;
    struct lookup *lookup = socket->lookup;
    struct net *net = socket->net;
    start_thread(lookup, net);
    uint64_t waited_ms = uv_now(timer->loop) - lookup->since_ms;
    bool answered = lookup->started && lookup->holders == 1;
    if (!answered && waited_ms < PATIENCE_MS) {
        uv_timer_start(timer, on_poll, waited_ms < QUICK_FOR_MS ? QUICK_POLL_MS : SLOW_POLL_MS, 0);
        return;
    }
    net_enter(net);
    if (answered && lookup->status == 0) {
        lookup->found(socket, lookup->addresses);
        lookup->addresses = NULL;
    } else {
        socket_fail(socket, lookup_failure(answered ? lookup->status : EAI_AGAIN));
    }
    end_lookup(socket);
    net_leave(net);
}

void lookup_begin(struct socket *socket, const struct address *address,
                  void (*found)(struct socket *socket, struct addrinfo *addresses))
{
    uv_loop_t *loop = &socket->net->loop;
    struct lookup *lookup = malloc(sizeof *lookup);
    if (!lookup) {
        socket_fail(socket, "out of memory");
        return;
    }
    *lookup = (struct lookup){{.data = socket}, *address, found, uv_now(loop), .holders = 1};
    socket->lookup = lookup;
    socket->end_lookup = end_lookup;
    socket->channel.dialling = "its name is being looked up";
    start_thread(lookup, socket->net);
    uv_timer_init(loop, &lookup->timer);
    uv_timer_start(&lookup->timer, on_poll, QUICK_POLL_MS, 0);
}
