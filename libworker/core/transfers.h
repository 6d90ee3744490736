/* A variable's optimizer state on its way from the shards, or its value and state on their way to
 * them. The data lies in a buffer of the library's, since a call may be given up half-way. */
#ifndef LW_CORE_TRANSFERS_H
#define LW_CORE_TRANSFERS_H

#include "libworker/core/client.h"

struct transfer {
    uint32_t variable;
    bool put, has_value, has_state;
    uint64_t updates;
    uint64_t elements; /* of each array */
    unsigned array_count;

    uint64_t turn;    /* the client's, when it began */
    uint32_t pending; /* chunks still to send or receive */
    float *arrays;    /* the value if it has one, then the state, end to end */
};

/* Copies `shape`, with room for its arrays. NULL when out of memory. Free it with free(). */
struct transfer *transfer_create(const struct transfer *shape);

static inline float *transfer_array(struct transfer *transfer, unsigned index)
{
    return transfer->arrays + index * transfer->elements;
}

/* Waits until a transfer of the variable may begin. If one of the same direction was begun since
 * the last token, it has ended by then, and becomes the caller's as *ended. */
int client_await_transfer(struct client *client, uint32_t variable, bool put,
                          struct transfer **ended, struct error *error);

/* Only right after client_await_transfer() gave LW_OK and no transfer. Takes `transfer`. */
void client_begin_transfer(struct client *client, struct transfer *transfer);

#endif
