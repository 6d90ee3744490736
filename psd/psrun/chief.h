/* The part of one task that sees the whole job. It deals out the work, takes every task through the
 * exchange of note.h, and decides the exit status. It starts no process.
 *
 * The first chief is in task 0. Each keeps an heir informed, which takes its place when it is lost.
 * A partition can thus leave two. The one whose shards cannot go on then stops its side. */
#pragma once

#include "psd/psrun/course.h"

int chief_init(struct chief *chief, struct error *error);

/* After chief_init(): goes on from the will of the chief that was lost for that `reason`. */
int chief_succeed(struct chief *chief, json_t *will, const char *reason, struct error *error);

/* Several times a second. */
void chief_tick(struct chief *chief);

void chief_send_heartbeats(struct chief *chief);

/* Whether its task should stay a moment, for others to hear the verdict. */
bool chief_lingers(const struct chief *chief);
