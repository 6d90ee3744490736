/* When a job closes on this shard: after psctl stop, a signal or --exit-when-done. It first tries
 * for a last checkpoint. This module only decides, and job.c acts. */
#pragma once

#include "psd/job/custody.h"
#include "psd/job/schedule.h"

struct ending {
    const struct job_env *env;
    struct roster *roster;
    struct barriers *barriers;
    struct schedule *schedule;
    struct custody *custody;

    bool stop_requested, stops_alone;
    uint64_t stop_idle_ms; /* with no worker */
    uint64_t deserted_ms;  /* since the last worker vanished */
    bool last_file_failed; /* so it stays */
    struct job_closing {
        bool begun, signalled, tried_alone;
        int status;
        uint64_t deadline_ms;
    } closing;
};

/* As a generation stops, and as a job is discarded or has closed. */
void ending_clear_generation(struct ending *ending);
void ending_clear(struct ending *ending);

void ending_request_stop(struct ending *ending, bool alone);
void ending_signal(struct ending *ending);
void ending_tick(struct ending *ending, uint64_t awake_ms);

/* After every event, in this order. The first says that shard 0 is to end a stopped job itself; the
 * second, that an ended job is to be freed now; the third, that the job has closed. */
bool ending_must_end(struct ending *ending);
bool ending_lets_go(struct ending *ending);
bool ending_has_closed(struct ending *ending, int *status);

/* Whether nothing is left to wait for but that the job's values be stored. */
bool ending_is_held_up(const struct ending *ending);
