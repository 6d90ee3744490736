/* A job is made of these, each of which uses only those above it and is written by its own module.
 * report.c, workers.c, recovery.c, succession.c and job.c work across them. */
#pragma once

#include "psd/job/move.h"
#include "psd/job/overdue.h"
#include "psd/job/partings.h"
#include "psd/job/queue_copy.h"
#include "psd/job/slices.h"
#include "psd/job/watch.h"

struct job_parts {
    struct job_env env;
    struct sessions sessions;
    struct lanes lanes;
    struct generation generation;
    struct feeds feeds;
    struct roster roster;
    struct queue_copy queue_copy;
    struct move move;
    struct partings partings;
    struct watches watches;
    struct slices slices;
    struct snapshots snapshots;
    struct uploads uploads;
    struct chains chains;
    struct files files;
    struct fetches fetches;
    struct barriers barriers;
    struct schedule schedule;
    struct custody custody;
    struct ending ending;
    struct overdue overdue;
};
