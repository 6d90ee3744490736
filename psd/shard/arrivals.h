/* Hands each new connection to whatever its first frame asks for. */
#pragma once

#include "psd/shard/guests.h"
#include "psd/shard/posts.h"

/* The user fills it. */
struct arrivals {
    struct guests guests;
    struct table *table;
    struct set *set;
    struct posts *posts;
    const bool *exiting;
};

void arrivals_init(struct arrivals *arrivals, const struct job_env *env);
