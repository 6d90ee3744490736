/* One shard of the parameter server, as a state machine without I/O. Connections, time and finished
 * disk work go in; frames and requests to its host come out. The same code runs in psd, embedded in
 * a worker, and in the simulation.
 *
 * Everything here is called on one thread, which also serves the control connections. Each lane may
 * have a thread of its own. */
#ifndef PSD_CORE_SHARD_H
#define PSD_CORE_SHARD_H

#include "proto/base/log.h"
#include "proto/channel.h"
#include "proto/tensors.h"
#include "psd/lane/counts.h"

#define DEFAULT_TIMEOUT_MS 20000
#define DEFAULT_STEP_TIMEOUT_MS 600000

struct shard;

struct shard_host {
    /* Runs `call` on the lane's thread, and waits for it. */
    void (*on_lane)(struct shard_host *host, uint32_t lane, void (*call)(void *), void *argument);

    /* Within on_lane(): makes a channel of that lane for the same connection, or returns NULL. */
    struct channel *(*move)(struct shard_host *host, uint32_t lane, struct channel *channel);

    /* From any thread: asks for a call of shard_poll(). */
    void (*wake)(struct shard_host *host);

    /* The shard has nothing more to do. */
    void (*exit)(struct shard_host *host, int status);
};

/* The checkpoint folder. Requests are carried out later, in order. */
struct shard_disk {
    void (*save)(struct shard_disk *disk, const struct tensors *tensors); /* then shard_saved() */
    void (*load)(struct shard_disk *disk, struct part part);              /* then shard_loaded() */
    void (*remove)(struct shard_disk *disk, struct part part);
    void (*set_aside)(struct shard_disk *disk, struct part part);
    void (*keep)(struct shard_disk *disk, struct part part); /* its job, from being pruned */

    const char *folder; /* for workers to name */
    bool named; /* by the user, so any worker resumes from it. Otherwise it only recovers a job */
};

/* What it points to outlives the shard. */
struct shard_config {
    uint32_t index, count;
    uint32_t lane_count;
    uint32_t timeout_ms;
    uint64_t step_timeout_ms; /* only shard 0's counts */
    uint32_t max_connections;
    uint64_t max_descriptors;   /* which that follows from, for messages */
    uint32_t other_descriptors; /* of the process, which that limit leaves room for */
    uint64_t max_bytes;
    bool exit_when_done;
    uint64_t checkpoint_steps, checkpoint_ms; /* 0: never. Only shard 0's count */
    bool checkpoints_early;                   /* more often than that while the job is young */
    uint64_t instance;                        /* random */
    const char *local_address;                /* for workers on this host; may be empty */
    struct secret *secret;                    /* may be NULL */
    uint64_t (*now_ns)(void);        /* on any thread; it only measures, and never decides */
    uint64_t (*thread_cpu_ns)(void); /* the same, of the calling thread; may be NULL */
    const struct log *log;
    struct shard_host *host;
    struct shard_disk *disk; /* may be NULL */
};

struct shard *shard_create(const struct shard_config *config, uint64_t now_ms);

/* The lanes' threads still run, and no save is under way. */
void shard_destroy(struct shard *shard);

/* Before the first connection: a file that the folder holds, with its packed Job. Fits
 * checkpoint_scan(). */
void shard_found(void *shard, struct part part, const void *bytes, size_t size);

/* The job's files have been pruned. */
void shard_forget(struct shard *shard, uint64_t job);

void shard_accept(struct shard *shard, struct channel *channel);

/* Due every shard_tick_ms(). */
void shard_tick(struct shard *shard, uint64_t now_ms);
uint32_t shard_tick_ms(const struct shard *shard);

/* From within on_lane(), while that waits past a tick: queues heartbeats, and does nothing else. */
void shard_pulse(struct shard *shard);

void shard_poll(struct shard *shard);

/* `failure` is NULL on success. shard_loaded() takes the tensors. Its failure is `lasting` if the
 * file is damaged or gone, and not if only this read failed. */
void shard_saved(struct shard *shard, const struct tensors *tensors, const char *failure);
void shard_loaded(struct shard *shard, struct tensors *tensors, const char *failure, bool lasting);

/* Returns a packed ShardReport for the caller to free, or NULL when out of memory. It waits for
 * each lane once. */
uint8_t *shard_report(struct shard *shard, size_t *size, struct shard_counts *counts);

/* Tries briefly for one more checkpoint, and exits. */
void shard_terminate(struct shard *shard);

#endif
