/* The chunks that one lane holds of its shard's tensors. Everywhere in a lane, and on its
 * connections, a chunk goes by its index here. */
#pragma once

#include "proto/channel.h"
#include "proto/tensors.h"
#include "psd/lane/shown.h"
#include "psd/optimizer/optimizer.h"

#define NO_ANCHOR UINT32_MAX

struct holding {
    const struct chunk *chunk;
    const struct wire *wire; /* of its gradients */
    float *value;
    struct shown shown; /* which whoever changes the value renews */
    uint64_t *updates;  /* how often it has been changed by a step */
};

struct holdings {
    struct tensors *live;
    const Pb__Job *spec;
    const struct kernels *kernels;
    struct holding *at;
    uint32_t count;
    uint32_t anchor;  /* its first chunk of that variable, with which its rows step */
    uint8_t *encoded; /* room for what is shown, where that is not the value */
    size_t encoded_bytes;
};

/* Returns false when out of memory. It is to be freed even then. */
bool holdings_init(struct holdings *holdings, struct tensors *live, uint32_t lane,
                   uint32_t lane_count);
void holdings_free(struct holdings *holdings);

/* The chunk's part of an array of the tensors: 0 is the value, and the rest optimizer state. */
static inline float *holding_array(const struct holdings *holdings, uint32_t index, unsigned array)
{
    return tensors_chunk(holdings->live, holdings->at[index].chunk, array);
}

static inline size_t holding_bytes(const struct holding *holding)
{
    return holding->chunk->count * sizeof(float);
}

#define MAX_COPIED_ARRAYS (MAX_TENSOR_ARRAYS + 1)

/* Adds all that a replica needs of the chunk: the value, the state, and what workers see if that
 * does not follow from the value. The second is due when those have been written. */
void holding_gather(const struct holdings *holdings, uint32_t index, struct gather *gather);
void holding_note_copied(struct holding *holding);
