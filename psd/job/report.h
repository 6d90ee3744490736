/* A job that stands still explains itself: in the log, in heartbeats and to psctl status. */
#pragma once

#include "psd/job/parts.h"

/* Whom or what the job has long waited for here, or nothing. */
struct error report_wait(const struct job_parts *job);

/* To all its sessions. With `busy`, a lane may be in the middle of a call. */
void report_heartbeats(struct job_parts *job, const char *awaited, bool busy);

/* Appends a ShardReport to `out` as one of a JobReports. False when out of memory. */
bool report_list(struct job_parts *job, bool with_workers, struct byte_queue *out);

void report_status(struct job_parts *job, struct session *asker);
void report_to_followers(struct job_parts *job);
