/* Carries out the barriers at which all shards take a snapshot of one step.
 *
 * Shard 0 names the step in a Barrier before it gives out that step's first token, and has one open
 * at a time. Whoever hears a Barrier carries it to the other shards, and whoever has heard Saved
 * from all of them tells them that it is Settled. */
#pragma once

#include "psd/job/fetches.h"

struct barriers {
    const struct job_env *env;
    struct generation *generation;
    struct sessions *sessions;
    struct snapshots *snapshots;
    struct files *files;
    struct fetches *fetches;

    uint64_t checkpoints, failed_checkpoints; /* since the shard started */
    struct error checkpoint_failure;          /* of the newest, or empty */
    uint64_t marked_serial;
    bool tried_since_mark; /* to write a checkpoint, which may have failed */

    struct newest_barrier {
        struct barrier barrier;
        bool open;    /* not yet Settled */
        bool repeats; /* its file may be part of an earlier checkpoint of the same step */
        bool awaits_upload;
        bool unserved;   /* its worker went without that */
        uint64_t upload; /* that it is of */
        bool done;       /* here, with `failure` unless that is empty */
        struct error failure;
        uint64_t done_ms;
    } newest;
    uint64_t whole_ns; /* when a checkpoint last became whole, or the generation began */
};

/* As a generation stops, is reset and begins to run. */
void barriers_cancel(struct barriers *barriers);
void barriers_forget_failure(struct barriers *barriers);
void barriers_start(struct barriers *barriers);

void barriers_begin(struct barriers *barriers, struct barrier barrier);
void barriers_poll(struct barriers *barriers);

/* An upload has arrived, which may be the one that the barrier has asked for. */
void barriers_offer(struct barriers *barriers, const struct session *session,
                    struct snapshot *upload);

/* Takes the snapshot of a barrier, whose save is over. */
void barriers_saved(struct barriers *barriers, struct snapshot *snapshot, const char *failure);

/* From a carrier of this generation's news. */
void barriers_receive(struct barriers *barriers, struct session *session, struct barrier barrier);
void barriers_settle(struct barriers *barriers, struct barrier barrier, bool whole);

void barriers_send_saved(struct barriers *barriers, struct session *session);

/* In a take-over: all up to this one are past, without this part. */
void barriers_skip_to(struct barriers *barriers, uint64_t serial);

/* Lets the next one be set, though nobody has settled this one. */
void barriers_abandon(struct barriers *barriers);

/* Only later barriers count for `tried_since_mark`. The second goes back to before those. */
void barriers_mark(struct barriers *barriers);
void barriers_rewind(struct barriers *barriers);
