/* One lane of a replica. It takes closed steps from the lanes that own its chunks, and applies them
 * by the same rules, so that it holds the same bits. Every function runs on the lane's thread. */
#pragma once

#include "proto/channel.h"
#include "psd/lane/holding.h"

struct mirror;
struct shelf;

/* It has nothing yet. NULL when out of memory. */
struct mirror *mirror_create(struct tensors *live, struct shelf *shelf, uint32_t lane,
                             uint32_t lane_count);
void mirror_destroy(struct mirror *mirror); /* which may be NULL */

/* Each takes over the connection, or closes it and returns false. The second is a worker's. */
bool mirror_accept(struct mirror *mirror, struct channel *channel, const Pb__Feed *feed);
bool mirror_link(struct mirror *mirror, struct channel *channel);

void mirror_tick(struct mirror *mirror, uint64_t awake_ms, uint64_t limit_ms);

/* Closes all connections, and returns whether it has all its chunks and rows. */
bool mirror_close(struct mirror *mirror);

/* The same, and its chunks are at the start of the generation that their tensors name. */
void mirror_begin(struct mirror *mirror);

/* For the lane that goes on from it. The caller frees the result, the chunks' versions. The mirror
 * is gone. */
uint64_t *mirror_bequeath(struct mirror *mirror, struct holdings *holdings, struct point *reach);

/* The newest that its owner had come to when it sent a step. */
uint64_t mirror_barrier(const struct mirror *mirror);
