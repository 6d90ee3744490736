/* A variable's optimizer state on its way from the shards, or its value and state on their way to
 * them. The data lies in a buffer of the library's, since a call may be given up half-way. It
 * travels a chunk at a time, in Get, Got and Put frames. */
#pragma once

#include "libworker/core/steps.h"

struct transfer {
    uint32_t variable;
    bool put, has_value, has_state;
    uint64_t updates;
    uint64_t elements; /* of each array */
    unsigned array_count;

    uint64_t turn;    /* the caller's, when it began */
    uint32_t pending; /* chunks still to send or receive */
    float *arrays;    /* the value if it has one, then the state, end to end */
};

/* Copies `shape`, with room for its arrays. NULL when out of memory. Free it with free(). */
struct transfer *transfer_create(const struct transfer *shape);

static inline float *transfer_array(struct transfer *transfer, unsigned index)
{
    return transfer->arrays + index * transfer->elements;
}

struct transfers {
    const struct client_config *config;
    struct requests *requests;
    struct chunks *chunks;
    const struct steps *steps;
    struct transfer **by_variable; /* under way, or ended and not yet collected */
};

extern const struct link_traffic transfers_traffic;

/* As in client.h. */
int transfers_await(struct transfers *transfers, uint32_t variable, bool put,
                    struct transfer **ended, struct error *error);
void transfers_begin(struct transfers *transfers, struct transfer *transfer);
