/* Keeps the shards, once no worker is left, until every job's values are somewhere else too. It
 * asks every shard, in rounds. */
#pragma once

#include "psd/psrun/deal.h"
#include "psd/psrun/place.h"

struct outcome {
    /* Set by the owner. */
    struct net *net;
    const struct settings *settings;
    const struct place *place;
    const struct deal *deal;

    /* Of the last round. */
    const struct witness *unstored; /* a shard that holds values that are nowhere else, or NULL */
    bool writing;                   /* one has yet to find out */
    struct error failure;           /* why the values are not where they belong, or empty */

    struct witness *witnesses;
    uint64_t began_ms, round_ms, reminded_ms;
    bool in_round;
};

int outcome_init(struct outcome *outcome, struct error *error);

/* Several times a second, until it returns true: the shards may go. Unstored values hold them only
 * if they are `needed`, and nothing does if the job is `hurried`. */
bool outcome_tick(struct outcome *outcome, bool needed, bool hurried);
