/* The table of a worker's chunks: which values it holds, which are on their way, and what each link
 * has yet to send. Nothing here touches a channel. */
#pragma once

#include "libworker/core/links.h"

struct chunk_state {
    uint64_t version;
    uint32_t round;       /* in which it was asked for */
    uint32_t link, index; /* the lane has its own numbering */
    bool missing;         /* asked for, and not back in a version that will do */
    bool granted;         /* the shard may write it */
    bool asked_state;
    uint8_t queue;   /* from which it was granted */
    uint64_t wanted; /* the version that it is to read from a copy */
};

/* All but a Get are answered with the chunk's value, which is the library's until then. */
enum chunk_queue {
    CHUNK_EVEN_PUSHES, /* by the parity of the step's serial */
    CHUNK_ODD_PUSHES,
    CHUNK_PULLS,
    CHUNK_PUTS,
    CHUNK_GETS,
    CHUNK_READINGS, /* pushed, and to be asked of the link's reader */
    CHUNK_QUEUES,
};

struct link_chunks {
    uint32_t *numbers; /* by index */
    uint32_t count;
    struct bitset queues[CHUNK_QUEUES]; /* of indexes */
    uint64_t rewound_serial;            /* pushes up to this one may have been sent before */
};

struct chunks {
    const struct client_config *config;
    struct links *links;
    struct chunk_state *states;
    struct link_chunks *by_link;
    uint32_t *missing_by_variable;
    uint64_t missing;
    uint32_t round;  /* values asked for in an earlier round will not do */
    int64_t awaited; /* the variable whose arrival wakes the caller, or -1 for any */
};

/* Deals the chunks over the links. False when out of memory. */
bool chunks_open(struct chunks *chunks);
void chunks_close(struct chunks *chunks);

static inline const struct chunk *chunks_at(const struct chunks *chunks, const struct link *link,
                                            uint32_t index)
{
    return &chunks->config->layout->chunks[chunks->by_link[link->number].numbers[index]];
}

/* NULL if the link has no such chunk. */
static inline const struct chunk_state *chunks_state(const struct chunks *chunks,
                                                     const struct link *link, uint32_t index)
{
    const struct link_chunks *own = &chunks->by_link[link->number];
    return index < own->count ? &chunks->states[own->numbers[index]] : NULL;
}

void chunks_enqueue(struct chunks *chunks, uint32_t variable, enum chunk_queue queue);

/* The lowest index in the queue, which forward needs first, or NO_CHUNK. chunks_take() removes it,
 * as a chunk that the shard may now answer for. */
#define NO_CHUNK UINT32_MAX
uint32_t chunks_peek(struct chunks *chunks, const struct link *link, enum chunk_queue queue);
uint32_t chunks_take(struct chunks *chunks, const struct link *link, enum chunk_queue queue);

/* Asks for each chunk that is not on its way, and whose value at hand will not do for `step`. With
 * `anew` none will. */
void chunks_pull_old(struct chunks *chunks, uint64_t step, bool anew, bool frozen_too);
void chunks_pull_frozen(struct chunks *chunks);

/* All values at hand are of that step. */
void chunks_keep(struct chunks *chunks, uint64_t step);

/* A push has been taken, and its grant goes to the link's reader. */
void chunks_read_copy(struct chunks *chunks, const struct link *link, uint32_t index,
                      uint64_t wanted);

/* The link has a new connection, so what was asked on the old one is queued again. An async push
 * may have counted, and so only its value is. */
void chunks_rewind(struct chunks *chunks, const struct link *link, uint64_t serial);

/* A value has come. One that will not do for `step` is asked for again. */
void chunks_arrive(struct chunks *chunks, const struct link *link, uint32_t index, uint64_t version,
                   uint64_t step);
void chunks_note_got(struct chunks *chunks, const struct link *link, uint32_t index);
void chunks_await(struct chunks *chunks, int64_t variable);
