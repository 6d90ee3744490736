/* What a job's workers say and are told: attaching, tokens, leaving and eviction. */
#pragma once

#include "psd/job/parts.h"

/* On shard 0, before the generation runs. False when out of memory. */
bool workers_start_queue(struct job_parts *job);

/* Whether it has workers beside which another may attach without the lead. */
bool workers_run_job(const struct job_parts *job);

/* Those that have waited for the queue's copy. */
void workers_send_answers(struct job_parts *job);

void workers_answer_attach(struct worker *worker);

/* Both are as a channel's `receive`. The last worker to finish ends the job. One that is not
 * to be `answered` at once is among the partings. */
int workers_receive(struct job_parts *job, struct session *session, const struct frame *frame,
                    struct error *error);
int workers_leave(struct job_parts *job, struct session *session, const struct frame *frame,
                  bool *answered, bool *ends_job, struct error *error);

/* Takes a worker out of the job, and leaves its session. With a reason, logs that and tells the
 * others. */
void workers_evict(struct job_parts *job, struct worker *worker, const char *reason);

/* Evicts it, tells it why, and ends its session. `job` is the job_parts. */
void workers_expel(void *job, struct worker *worker, const char *reason);

/* Tells fixed ranks if they all wait for each other. */
void workers_break_deadlock(struct job_parts *job);

/* Evicts those that a lane has lost. */
void workers_poll(struct job_parts *job);

/* Evicts all without a word to the log, and ends the sessions of all who were workers. */
void workers_drop_all(struct job_parts *job, const char *reason);
