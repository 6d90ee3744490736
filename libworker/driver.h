/* The I/O threads: the libuv shell around a client.
 *
 * Each has a loop and its own connections, and runs the client under the one lock. They read, write
 * and encrypt without it. The first has every connection until one proves to carry large payloads.
 */
#pragma once

#include "libworker/arena.h"
#include "libworker/core/client.h"
#include "proto/base/cores.h"
#include "proto/net/net.h"

struct driver {
    /* Set by the owner. The lock guards the client, and the condition tells of its progress. */
    pthread_mutex_t *lock;
    pthread_cond_t *progress;
    struct arenas *arenas;
    uint32_t most_threads; /* 0 leaves it to the machine */

    struct client *client; /* NULL unless the threads run */
    struct client_host host;
    struct secret *secret;
    struct io_thread *threads[MAX_IO_THREADS];
    uint32_t thread_count;
    struct convoy convoy;
    bool rdma;
    uint32_t turn; /* of the thread that gets the next data connection */
    uint64_t due_ms;
    uint64_t bytes_sent, bytes_received; /* by threads that have ended */
    bool stopping;
};

/* Fills in the config's host and seed. With the lock held, as for all of these. */
int driver_start(struct driver *driver, struct client_config config, struct error *error);

/* After a call into the client: wakes a thread if that left it work. */
void driver_kick(struct driver *driver);

/* Fills in what the threads have done since the last such call. */
void driver_take_waits(struct driver *driver, lw_waits *waits);

void driver_count_bytes(const struct driver *driver, lw_stats *stats);

/* Releases the lock meanwhile. The client is gone afterwards. */
void driver_stop(struct driver *driver);
