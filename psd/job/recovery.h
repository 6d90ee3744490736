/* Starting, restoring and ending a job's generations. A shard decides none of this: the worker that
 * holds the lead looks at all shards, and tells each where its values are to come from. */
#pragma once

#include "psd/job/parts.h"

/* Claim, Release, Query, Reset, Piece and Records. */
int recovery_receive(struct job_parts *job, struct session *session, const struct frame *frame,
                     struct error *error);

/* The file that a Reset named has been read, or `tensors` is NULL. So may `leader` be. */
void recovery_loaded(struct job_parts *job, struct tensors *tensors, struct session *leader);

/* The values that the job begins with have been written, or could not be. */
void recovery_saved_initial(struct job_parts *job, const char *failure);

/* Runs the generation of a replica, whose contents it takes. `home` is the job's first part on this
 * member, and may be `job`. */
void recovery_inherit(struct job_parts *job, const struct heritage *heritage,
                      const struct job_parts *home);

/* Unless that is old news. */
void recovery_end(struct job_parts *job, struct point point);

/* Ends the generation and frees its values. Its workers are told the reason. */
void recovery_free(struct job_parts *job, const char *reason);
