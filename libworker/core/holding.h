/* Where the workers hold a job's variables: of which step this one holds them, and who gives them
 * to a newcomer. Nothing here touches a channel.
 *
 * A step with newcomers begins with an election, an all-reduce whose winner is the oldest of those
 * with the newest state. If that is not the state which the step starts from, all leave, and the
 * job is reset to it. */
#pragma once

#include "libworker/core/calls.h"
#include "libworker/core/seeds.h"

struct holding {
    const struct client_config *config;
    const struct membership *member;
    const struct requests *requests;
    struct calls *calls;
    struct seeds *seeds;

    uint64_t step, position;     /* that the caller's state starts. Its initial one starts step 0 */
    struct stored_parts fetched; /* of a checkpoint that is newer than that, or empty */
    uint64_t rewound_stamp, wanted_step; /* of the last generation that it left for a reset */

    /* This ends with the membership. */
    struct term {
        bool has_served; /* in a step */
        bool rewind_due;
        int64_t election, ballot; /* the call, or 0, and its buffer */
    } now;

    /* Of the caller's token. */
    int donor;
    bool needs_state, restores;
};

/* For a token that has just been taken. Then holding_elect() is repeated until it gives LW_OK, or
 * LW_ELOST if the token is void. */
void holding_begin_step(struct holding *holding);
int holding_elect(struct holding *holding);

/* LW_EORDER if the caller has not taken over the state that it was to. */
int holding_end_step(struct holding *holding, struct error *error);

/* For LW_DONE. Returns whether the caller holds, or can load, the final state. */
bool holding_conclude(struct holding *holding);

/* lw_load() and lw_hold(). */
int64_t holding_load(const struct holding *holding, int64_t variable, void *to,
                     struct error *error);
int holding_take(struct holding *holding, struct error *error);

struct point holding_point(const struct holding *holding);

/* The newest step whose state it has, in the caller's hands or fetched. */
uint64_t holding_newest_step(const struct holding *holding);

/* Keeps the checkpoint that the seeds have fetched, if any. */
void holding_keep_fetched(struct holding *holding, struct point point);

void holding_forget(struct holding *holding);
