/* The checkpoint files of jobs that are not running: a draining shard passes them on before it
 * leaves, and after a loss each member gives its own to one more. A job that trains on needs
 * neither, since it writes another checkpoint as soon as it has moved. */
#pragma once

#include "psd/set/set.h"
#include "psd/shard/table.h"

/* The user fills the first group, and the rest starts as zeros. */
struct estate {
    struct table *table;
    struct set *set;

    uint64_t members[MAX_MEMBERS]; /* as it last saw them */
    size_t member_count;
};

void estate_advance(struct estate *estate);

/* `failure` is NULL on success. */
void estate_note_passed(struct estate *estate, const char *name, const char *failure);

/* Whether a drain has nothing left to pass on for now, and whether some file is on its way. */
bool estate_is_settled(const struct table *table);
bool estate_is_moving(const struct table *table);
