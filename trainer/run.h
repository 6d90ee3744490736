/* One run of `worker`, from its parts being ready to its last line of results. */
#ifndef TRAINER_RUN_H
#define TRAINER_RUN_H

#include "trainer/data/stalls.h"
#include "trainer/report/report.h"
#include "trainer/team.h"

#include <pthread.h>

/* The timed part of training: from the first timed token to the latest. */
struct stopwatch {
    uint64_t start_ns; /* 0 until then */
    int64_t start_position;
    bool from_idle;         /* no step came before the first timed one */
    lw_stats start, latest; /* of the first team */
    int64_t start_input_wait_ns;
    uint64_t chores_ns; /* of the first team too, */
    int64_t rejoins_ns; /* as are its waits in steps that ended with joining again */
    int64_t steps;
    int64_t images; /* trained on by this worker since its last step was reported */
};

struct run {
    const struct options *options;
    const struct log *log;
    struct task task;
    struct devices devices;
    struct report *report;
    lw_trace *trace;   /* NULL without --trace */
    struct crew *crew; /* a member for each team */
    struct team teams[UPDATE_MAX_DEVICES];
    struct stall_watcher watcher; /* names a file of the flags whose storage hangs */
    bool failed;

    pthread_mutex_t lock; /* while teams train: guards `report` and all that follows */
    bool described;
    lw_token token; /* the latest */
    double loss;    /* of the latest step */
    struct stopwatch stopwatch;
};

/* describe.c: prints the header and notes the settings, once the first token has told the size of
 * the job. Later calls do nothing. */
void run_describe(struct run *run);

/* describe.c: reports what bounded the run. */
void run_conclude(struct run *run, const struct time_spent *spent);

/* train.c: trains, saves and evaluates, or leaves early on request. */
int run_train(struct run *run, struct error *error);

/* evaluate.c: --eval. */
int run_evaluate_only(struct run *run, struct error *error);

/* evaluate.c: scores and reports the values of the current step, or the final ones. The first needs
 * only the calling team; the second uses all. */
int run_evaluate_midway(struct run *run, struct team *team, const lw_token *token,
                        struct error *error);
int run_evaluate_final(struct run *run, struct error *error);

/* worker.c: adds a slice that ends now to --trace, if that was given. */
void run_trace(const struct run *run, const char *track, const char *name, uint64_t begin_ns);

/* worker.c: logs the error and makes the exit status 1, for a failure after which the other results
 * are still worth having. */
void run_fail_later(struct run *run, const struct error *error);

/* save.c: writes --save, if it was given. */
int run_save(struct run *run, struct team *team, struct error *error);

/* save.c: the same for the first team's last values, which must not be lost. If the write fails,
 * the worker leaves them with the shards and this fails, or it stores them elsewhere and the run
 * fails later. */
int run_save_last(struct run *run, struct error *error);

#endif
