/* The libuv shell around a shard: one event loop for control connections, and one for each lane. */
#pragma once

#include "proto/net/net.h"
#include "psd/shard/shard.h"

struct server {
    struct net net; /* the control loop; the owner may add handles to it */
    struct shard *shard;
    struct listener tcp, local;

    char address[ADDRESS_BYTES]; /* for other shards */
    struct shard_host host;
    struct lane_thread *lanes;
    uint32_t lane_count;
    uv_timer_t tick;
    uint64_t pulse_ns;      /* when heartbeats are overdue */
    pthread_mutex_t moving; /* a lane takes a connection from the control loop */
    uv_async_t wake, stop;
    struct secret *secret;
    struct secret fresh_secret; /* being read, off the loop */
    uv_work_t secret_reading;
    bool reads_secret;
    int status;
};

/* One lane for every 4 processors, and at most 4. */
uint32_t server_default_lanes(void);

/* The server fills in the host, instance, addresses and connection limit of `config`. Without
 * `listen` it serves only this user on this host. Call server_close() whatever the result. */
int server_open(struct server *server, struct shard_config config, const struct address *listen,
                struct error *error);

/* Serves on the calling thread until the shard exits or server_stop(). Returns the exit status. */
int server_run(struct server *server);

/* From any thread, until server_close(). Takes no last checkpoint. */
void server_stop(struct server *server);

/* `server` may be zeros. */
void server_close(struct server *server);
