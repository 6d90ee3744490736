/* What the chief leaves to its heir: the deal, and what has become of the job so far. */
#pragma once

#include "psd/psrun/course.h"

/* Chooses the heir, sends it the will, and tells the tasks that have yet to hear of it. */
void will_send(struct chief *chief);

/* Into a chief that chief_init() has set up. Also gives the task that wrote it. False if it makes
 * no sense. */
bool will_read(struct chief *chief, json_t *will, int *testator);
