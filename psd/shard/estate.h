/* The checkpoint files that a draining shard passes on before it leaves: those of jobs that are not
 * running on it. One that trains on elsewhere writes another checkpoint as soon as it has moved. */
#pragma once

#include "psd/set/set.h"
#include "psd/shard/table.h"

void estate_advance(struct table *table, const struct set *set);

/* `failure` is NULL on success. */
void estate_note_passed(struct table *table, struct set *set, const char *name,
                        const char *failure);

/* Whether nothing is left to pass on for now, and whether some file is on its way. */
bool estate_is_settled(const struct table *table);
bool estate_is_moving(const struct table *table);
