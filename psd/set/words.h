/* What a shard says to its contacts, and what it makes of their words: charters, votes, wishes to
 * join, and how far each one's jobs are. */
#pragma once

#include "psd/set/set.h"

extern const struct mesh_hooks words_hooks;

/* Takes over a connection whose first frame is this Beat. */
int words_accept(struct set *set, struct channel *channel, const struct frame *frame,
                 struct error *error);

/* Tells the others, if that is news. The second is NULL if the member has not spoken in this epoch.
 */
void words_tell_progress(struct set *set, Pb__Progress **jobs, size_t count, bool bequeaths);
const Pb__Word *words_progress_of(const struct set *set, uint64_t member);
