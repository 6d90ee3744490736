/* What a job is given by the shard that it runs on, and the shard by its shell. */
#pragma once

#include "proto/address.h"
#include "proto/base/log.h"
#include "proto/channel.h"
#include "proto/charter.h"
#include "proto/job_name.h"
#include "psd/job/budget.h"
#include "psd/store/requests.h"

struct shard_host {
    /* Runs `call` on the lane's thread, and waits for it. */
    void (*on_lane)(struct shard_host *host, uint32_t lane, void (*call)(void *), void *argument);

    /* Within on_lane(): makes a channel of that lane for the same connection, or returns NULL. */
    struct channel *(*move)(struct shard_host *host, uint32_t lane, struct channel *channel);

    /* A channel to another shard, on this thread. NULL when out of memory. */
    struct channel *(*dial)(struct shard_host *host, const struct address *address);
    /* From any thread: asks for a call of shard_poll(). */
    void (*wake)(struct shard_host *host);

    /* The shard has nothing more to do. */
    void (*exit)(struct shard_host *host, int status);
};

/* What it points to outlives the shard. */
struct shard_config {
    uint32_t index, count;
    uint32_t lane_count;
    uint32_t copies;           /* of each part of a job. 0 for a shard that is in no set, ever */
    const char *address;       /* at which other shards reach it. See address_seen_from() */
    uint64_t machine, network; /* as in Member */
    const struct address *sponsors; /* members of the set that it is to join */
    uint32_t sponsor_count;
    uint32_t timeout_ms;
    uint64_t step_timeout_ms; /* only shard 0's counts */
    uint32_t max_connections;
    uint64_t max_descriptors;   /* which that follows from, for messages */
    uint32_t other_descriptors; /* of the process, which that limit leaves room for */
    uint64_t max_bytes;
    bool exit_when_done;
    uint64_t checkpoint_steps, checkpoint_ms; /* 0: never. Only shard 0's count */
    uint32_t further_checkpoints;             /* to keep, besides the newest two */
    bool checkpoints_early;                   /* more often than that while a job is young */
    uint64_t chained_bytes;    /* smaller tables are written whole, so checkpoints share no file */
    uint64_t instance;         /* random */
    const char *local_address; /* for workers on this host; may be empty */
    struct secret *secret;     /* may be NULL */
    uint64_t (*now_ns)(void);  /* on any thread; it measures, and decides only a lease */
    uint64_t (*thread_cpu_ns)(void); /* the same, of the calling thread; may be NULL */
    const struct log *log;
    struct shard_host *host;
    struct shard_disk *disk; /* may be NULL */
    struct cold_store *cold; /* the same */
};

/* The shard's, for all its jobs. */
struct shard_clock {
    uint64_t now_ms; /* of the latest tick */
    uint64_t born_ms;
};

/* The first group is fixed for the life of a job. */
struct job_env {
    const struct shard_config *config;
    const struct shard_clock *clock;
    struct budget *budget;
    const char *name;
    const struct log *log;       /* whose lines name the job */
    bool is_ward;                /* a further part of the job on this shard */
    const uint64_t *self;        /* the shard as a member, */
    const bool *admits;          /* whether another is about to join, */
    const struct error *trouble; /* and what its set waits for, if anything */

    /* The part of the job that this is. It changes only while no generation runs. */
    uint32_t index, count, lane_count;
    struct post post;
    Pb__Charter *route; /* while it has a post: the newest charter, with only this job */
};
