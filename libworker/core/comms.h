/* A worker's communicators, and the check of what its caller asks of one. Number 0 is that of all
 * fixed ranks, or the roster of the caller's step. */
#pragma once

#include "libworker/core/config.h"

/* What the caller asks for. `root` is also the other end of a send or a receive. */
struct order {
    enum call_kind kind;
    int comm, type, reduction, root, tag;
    const void *in;
    void *out;
    int64_t count;
    const int64_t *in_counts, *out_counts; /* of an all_to_all */
};

struct comm {
    uint64_t id, calls;
    uint32_t rank, size;
    uint32_t ranks[]; /* in the world. Communicator 0 lists none */
};

struct comms {
    const struct client_config *config;
    struct comm **all;
    uint32_t count;
};

/* False when out of memory. They are to be freed even then. */
bool comms_init(struct comms *comms);
void comms_free(struct comms *comms);

/* Returns the communicator's number, or an LW_E* code. */
int comms_add(struct comms *comms, const int *ranks, int count, int64_t tag, struct error *error);

/* Checks an order, and gives this worker's place in its communicator. */
int comms_check(const struct comms *comms, const struct order *order, struct seat *seat,
                struct error *error);

/* A checked order as its communicator's next call. `step` is as in Call. */
Pb__Call comms_number_call(struct comms *comms, const struct order *order, uint64_t step);

void comms_begin_step(struct comms *comms, const Pb__Token *token);

/* The id of the stream from one rank of the world to another. */
uint64_t comm_stream(const struct comm *comm, uint32_t from, uint32_t to, uint64_t tag);

static inline uint32_t comm_world_rank(const struct comm *comm, int rank)
{
    return comm->id ? comm->ranks[rank] : (uint32_t)rank;
}
