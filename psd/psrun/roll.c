#include "psd/psrun/roll.h"

#include <stdlib.h>
#include <string.h>

#include "psd/psrun/awake.h"

/* -1 for a worker that no psrun has started. See net_process_name(). */
static int rank_of(const Pb__WorkerReport *worker)
{
    static const char word[] = " rank ";
    const char *found = strstr(worker->name, word);
    long rank = found ? strtol(found + strlen(word), NULL, 10) : -1;
    return rank >= 0 && rank < MAX_WORKERS ? (int)rank : -1;
}

static void set_empty(struct roll *roll, bool empty)
{
    if (!empty)
        roll->empty_since_ms = 0;
    else if (!roll->empty_since_ms)
        roll->empty_since_ms = awake_ms();
}

void roll_hear(struct roll *roll, const Pb__ShardReport *report)
{
    if (report->stopping && !roll->stopped) {
        roll->stopped = true;
        roll->empty_since_ms = 0;
        memset(roll->outside, true, sizeof roll->outside);
    }
    bool empty = true;
    for (size_t i = 0; i < report->n_workers; i++) {
        const Pb__WorkerReport *worker = report->workers[i];
        int rank = rank_of(worker);
        if (rank >= 0)
            roll->outside[rank] = worker->expelled;
        empty &= worker->observer;
    }
    roll->unfinished = report->phase == PB__PHASE__READY || report->phase == PB__PHASE__LOADING;
    set_empty(roll, empty);
}

void roll_hear_nothing(struct roll *roll)
{
    set_empty(roll, roll->stopped);
}

/* A recovery also holds a step, but only for one timeout. */
int roll_check_quorum(struct roll *roll, const Pb__ShardReport *report, int live, int started,
                      const struct settings *settings, struct error *error)
{
    int joined = 0, missing = (int)report->quorum_missing;
    for (size_t i = 0; i < report->n_workers; i++)
        joined += !report->workers[i]->observer;
    bool some_ended = live < started;
    if (roll->stopped || missing == 0 || joined + missing <= live ||
        (!some_ended && joined < live)) {
        roll->short_since_ms = 0;
        return 0;
    }
    if (!roll->short_since_ms)
        roll->short_since_ms = awake_ms();
    bool certain = some_ended && report->point && report->point->step == 0;
    if (!certain && awake_ms() - roll->short_since_ms < 3 * settings->timeout_ms / 2)
        return 0;
    return error_set(error, "the first step waits for %d workers, but only %d %s", joined + missing,
                     live,
                     some_ended ? "can still come"
                                : "are started; let the program leave its number of workers to "
                                  "PSD_WORKERS");
}

const char *roll_dismissal(const struct roll *roll, int rank, const struct settings *settings)
{
    uint64_t empty_ms = roll->empty_since_ms ? awake_ms() - roll->empty_since_ms : 0;
    bool over = roll->stopped || !roll->unfinished;
    if (roll->outside[rank] && over && empty_ms >= settings->timeout_ms)
        return "the job has ended without it";
    if (empty_ms < settings->step_timeout_ms)
        return NULL;
    if (roll->stopped)
        return "it has outlasted 'psctl stop' by --step-timeout";
    return roll->outside[rank] ? "it was evicted, and has not come back in --step-timeout" : NULL;
}
