/* Where the workers hold a job's variables: of which step this one holds them, and who gives them
 * to a newcomer. Nothing here touches a channel.
 *
 * A step with newcomers begins with an election, an all-reduce that the newest state wins. Among
 * equals this generation's own comes first, and then the oldest worker's. If the winner's is not
 * the state which the step starts from, all leave, and the job is reset to it. */
#pragma once

#include "libworker/core/calls.h"
#include "libworker/core/seeds.h"

/* The generation that has a state as its own. Others may have made the same steps differently. */
struct origin {
    uint64_t stamp, generation;
};

struct holding {
    const struct client_config *config;
    const struct membership *member;
    const struct requests *requests;
    struct calls *calls;
    struct seeds *seeds;

    uint64_t step, position; /* that the caller's state starts. Its initial one starts step 0 */
    struct origin origin;
    struct stored_parts fetched; /* of a checkpoint that is newer than that, or empty */
    struct origin fetched_for;
    uint64_t rewound_stamp, wanted_step; /* of the last generation that it left for a reset */

    /* This ends with the membership. */
    struct term {
        bool has_served; /* in a step */
        bool has_moved;  /* with the job, and so has the state that this generation starts from */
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

/* Whether the caller holds, or can load, the state with which the job ended there. */
bool holding_has_end(const struct holding *holding, struct point end);

/* For LW_DONE. Returns the same. */
bool holding_conclude(struct holding *holding);

/* A generation begins with the newest state that this worker has. */
void holding_confirm(struct holding *holding, struct origin origin);

/* Whether the caller has the state that starts this step, from that generation. If the job has
 * moved there, the state goes with it. */
bool holding_has_made(const struct holding *holding, uint64_t stamp, uint64_t step);
void holding_follow_move(struct holding *holding, struct origin origin);

/* Leaves the generation, for a reset to the newest state. `step` is the best that is known of. */
int holding_rewind(struct holding *holding, uint64_t step);

/* lw_load() and lw_hold(). */
int64_t holding_load(const struct holding *holding, int64_t variable, void *to,
                     struct error *error);
int holding_take(struct holding *holding, struct error *error);

/* Of the caller's state, and of the newer of that and the fetched one. */
struct point holding_point(const struct holding *holding);
struct point holding_newest_point(const struct holding *holding);

/* Keeps the checkpoint that the seeds have fetched, if any, as the state of that generation. */
void holding_keep_fetched(struct holding *holding, struct point point, struct origin origin);

void holding_forget(struct holding *holding);
