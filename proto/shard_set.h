/* The shards behind a list of addresses, as a worker or psctl sees them. Each says which of how
 * many it is, so the list may be in any order. */
#pragma once

#include "proto/address.h"
#include "proto/base/text.h"
#include "proto/channel.h"
#include "proto/charter.h"
#include "proto/job_name.h"
#include "proto/point.h"

/* A control connection. */
struct remote {
    struct address address;
    struct channel *channel; /* NULL while there is none */
    bool resuming;           /* it stands for a part whose owner is lost, and is sent no news yet */
    struct post post;        /* zeros, unless a Route has named it */

    bool welcomed; /* and so the rest of this group is valid */
    uint32_t index, count, lanes, timeout_ms;
    uint64_t instance;
    char checkpoint_dir[512]; /* empty if it keeps none */
    bool named;
    char local_address[80];
    uint32_t copies;                        /* 0 unless it could found a set, */
    uint64_t member, machine, network, set; /* as its Welcome says */

    struct barrier saved; /* the last that it carried out, */
    struct error failure; /* with this, unless it is empty */
    uint64_t saved_upload;
};

struct shard_set {
    uint32_t count;
    struct remote **listed;                                  /* as in the list */
    struct remote **by_index;                                /* valid once all are welcomed */
    uint64_t roster_version, barrier_serial, settled_serial; /* the newest that were carried */
    bool settled_failed;
    Pb__Roster *roster;     /* in a set, the newest of each, */
    struct barrier barrier; /* for a part that is taken over */
};

/* The caller then fills `listed`. Returns false when out of memory. */
bool shard_set_init(struct shard_set *set, uint32_t count);
void shard_set_free(struct shard_set *set);

/* Introduces this client as `name`, for that job. From a channel's `opened`. */
void remote_open(struct remote *remote, const char *name, const char *job, bool is_worker);

/* Where on its host it keeps that job's checkpoints. */
struct shell_word remote_job_folder(const struct remote *remote, uint64_t job);

/* Takes a remote's Welcome. Fails, naming the shard, if that is missing from the list, doubled in
 * it or foreign to it. */
int shard_set_welcome(struct shard_set *set, struct remote *remote, const Pb__Welcome *welcome,
                      struct error *error);

bool shard_set_is_whole(const struct shard_set *set);

/* For a set that is whole: tells its shards of each other, unless they know. Returns 1 if they keep
 * copies, and so each answers with a Route; 0 if they go on as they are; or -1. */
int shard_set_found(const struct shard_set *set, struct error *error);

/* Points the remote, which has no connection, at a part of the job that a Route is about. False if
 * that part is vacant. */
bool remote_follow(struct remote *remote, const Pb__Charter *route, uint32_t part);

/* After LOSS_SECRET: what the user can do about it. */
void shard_set_advise(const struct shard_set *set, const struct remote *remote,
                      const struct secret *secret, struct error *advice);

/* To every shard but `except`, which may be NULL. */
void shard_set_send(const struct shard_set *set, const struct remote *except,
                    const ProtobufCMessage *message);

/* Tell every shard that the job ended there, and that the values of that end are stored. */
void shard_set_send_end(const struct shard_set *set, struct point end);
void shard_set_send_stored(const struct shard_set *set, struct point end);

static inline bool shard_set_has_open_barrier(const struct shard_set *set)
{
    return set->barrier.serial > set->settled_serial;
}

/* Sends the newest Roster, and the Barrier that is not settled. */
void shard_set_repeat_news(const struct shard_set *set, const struct remote *to);

/* A job's clients carry its news from shard to shard. Passes on a Roster, Barrier,
 * Want, Evicted or Saved, and returns whether the frame was one. When every shard has Saved a
 * barrier, they are all told that it is Settled, and `settled_serial` becomes its serial. */
bool shard_set_relay(struct shard_set *set, struct remote *from, const struct frame *frame);
