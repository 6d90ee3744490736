/* Tensors on the wire: one Piece for each chunk, in order. */
#pragma once

#include "proto/channel.h"
#include "proto/tensors.h"

/* The Contents that go before the Pieces of an upload. */
void piece_announce(const struct tensors *tensors, struct point point, bool parting,
                    struct channel *channel);

/* Replaces *tensors, which are for the same part, by those that a Contents announces. */
int piece_expect(struct tensors **tensors, const struct frame *frame, struct error *error);

/* From a channel's `drained`: lends it the chunk at `index`, from the first `array_count` arrays.
 */
void piece_send(const struct tensors *tensors, uint32_t index, unsigned array_count,
                struct channel *channel, struct gather *gather);

/* Stores a Piece, which must be the chunk at `index`. Without state, the chunk gets the optimizer's
 * initial one. The tensors' state is still zeros there. */
int piece_store(struct tensors *tensors, uint32_t index, const struct frame *frame,
                struct error *error);
