/* A job that stands still explains itself: in the log, in heartbeats and to psctl status. */
#pragma once

#include "psd/job/parts.h"

/* Whom or what the job has long waited for here, or nothing. */
struct error report_wait(const struct job_parts *job);

/* To all its sessions. With `busy`, a lane may be in the middle of a call. */
void report_heartbeats(struct job_parts *job, const char *awaited, bool busy);

/* Says once, in the log and to the workers, that new rows were refused. Only a pull fails for that,
 * and a loop may have none, or none after the refusal. */
void report_refusals(struct job_parts *job);

/* Appends a ShardReport to `out` as one of a JobReports. False when out of memory. */
bool report_list(struct job_parts *job, bool with_workers, struct byte_queue *out);

void report_status(struct job_parts *job, struct session *asker);
void report_to_followers(struct job_parts *job);
