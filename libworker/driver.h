/* The I/O thread: the libuv shell around a client. */
#pragma once

#include "libworker/arena.h"
#include "libworker/core/client.h"
#include "proto/net/net.h"

struct driver {
    /* Set by the owner. The lock guards the client, and the condition tells of its progress. */
    pthread_mutex_t *lock;
    pthread_cond_t *progress;
    struct arenas *arenas;

    struct client *client; /* NULL unless the thread runs */
    struct client_host host;
    struct secret *secret;
    struct net net;
    pthread_t thread;
    uv_async_t wake;
    uv_timer_t timer;
    uint64_t due_ms;
    bool stopping;
};

/* Fills in the config's host and seed. With the lock held. */
int driver_start(struct driver *driver, struct client_config config, struct error *error);

/* With the lock held, after a call into the client: wakes the thread if that left it work. */
void driver_kick(struct driver *driver);

/* With the lock held, which it releases meanwhile. The client is gone afterwards. */
void driver_stop(struct driver *driver);
