/* What a member moves for the jobs. Any member places a job that a client asks for, and gives up a
 * replica whose feed has broken. The owner of a job's part 0 is its steward, who moves it to the
 * even placement, and ends a placement that nobody uses. */
#pragma once

#include "psd/set/set.h"
#include "psd/shard/table.h"

/* Tells the set how far this member is, and halts the jobs that are ready to move. */
void steward_advance(struct table *table, struct set *set);
void steward_tick(struct table *table, const struct set *set);
void steward_amend(struct table *table, const struct set *set, struct draft *draft);
