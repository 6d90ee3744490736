/* The checkpoint files that a draining shard passes on before it leaves: those of jobs that are not
 * running. One that runs writes another checkpoint as soon as it has moved. */
#pragma once

#include "psd/set/set.h"
#include "psd/shard/table.h"

/* The user fills the first group. */
struct estate {
    const struct table *table;
    const struct set *set;

    bool dealt;
    uint32_t under_way; /* files */
};

/* Begins once the shard has no part of any job. */
void estate_advance(struct estate *estate);
void estate_note_passed(struct estate *estate);

static inline bool estate_is_settled(const struct estate *estate)
{
    return estate->dealt && estate->under_way == 0;
}
