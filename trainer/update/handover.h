/* The state of a job that its workers hold, on its way between the devices and a newcomer or the
 * shards: the values, the optimizer's arrays and its count of updates. */
#pragma once

#include "trainer/update/method.h"

/* Declares the variables, and what the shards cannot know of how they are updated. */
int handover_declare(struct update *update, struct error *error);

/* Does what a new token asks for, LW_DONE's too. If the state was lost on its way, that is no
 * failure, but the step is stale. */
int handover_begin_step(struct update *update, const lw_token *token, struct error *error);

/* Calls lw_finish() or lw_leave(), with the state first if the shards need it, and gives its last
 * result in `result`. A request to stop does not cut this short: nobody else may have the state. */
int handover_part(struct update *update, int (*farewell)(lw_worker *), int *result,
                  struct error *error);
