/* Which members one of them would let in and give up, and why it cannot. */
#pragma once

#include "psd/set/amend.h"
#include "psd/set/mesh.h"

/* Whether a shard has asked to join, and answers at its address. */
bool wishes_have_candidate(const struct mesh *mesh);

/* Admits such shards, and dismisses the lost. A silent member may come back, so it is kept if a job
 * could not go on without it. */
void wishes_apply(const struct mesh *mesh, struct draft *draft);

/* What the set waits for, and what the operator can do. Empty if nothing. */
void wishes_describe_trouble(const struct mesh *mesh, const Pb__Charter *charter, bool has_quorum,
                             struct error *text);
