/* Going on with a part whose owner is lost, in the same generation. No step closes until each
 * worker that this member has on its own part has attached here too, under its id, or is gone. */
#pragma once

#include "psd/job/parts.h"

/* An Attach that resumes has made this worker. False when out of memory. */
bool succession_note_resumer(struct job_parts *job, struct worker *worker,
                             const Pb__Attach *attach);

/* Ends the wait if it can. `home` is the job's other part on this member, and may be `job`. */
void succession_advance(struct job_parts *job, const struct job_parts *home);
