#include "psd/job/slices.h"

#include <stdlib.h>

#include "psd/lane/trace_ring.h"

#define NAMED_WORKERS 64 /* in one answer */

struct slice_reader {
    struct slice_reader *next;
    const struct worker *worker;
    uint64_t cursors[MAX_LANES];
};

static struct slice_reader **find(struct slices *slices, const struct worker *worker)
{
    struct slice_reader **link = &slices->readers;
    while (*link && (*link)->worker != worker)
        link = &(*link)->next;
    return link;
}

/* A worker's first reading only finds its place. */
static void read_rings(struct slices *slices, const struct worker *worker,
                       struct trace_reading *reading)
{
    struct lanes *lanes = slices->roster->generation->lanes;
    struct slice_reader **link = find(slices, worker);
    if (!*link) {
        *link = calloc(1, sizeof **link);
        if (!*link)
            return;
        (*link)->worker = worker;
        lanes_trace(lanes, true);
        reading = NULL;
    }
    for (uint32_t i = 0; i < lanes->count; i++) {
        if (lanes->rings[i])
            trace_ring_read(lanes->rings[i], &(*link)->cursors[i], reading);
    }
}

static void name_awaited(const struct roster *roster, const struct trace_reading *reading,
                         Pb__Slices *answer)
{
    for (size_t i = 0; i < reading->count && answer->n_workers < NAMED_WORKERS; i++) {
        uint32_t id = reading->slices[i].worker;
        bool wanted = reading->slices[i].kind == LANE_SLICE_WAIT;
        for (size_t j = 0; wanted && j < answer->n_workers; j++)
            wanted = answer->workers[j] != id;
        struct worker *worker = wanted ? roster_find(roster, id) : NULL;
        if (worker) {
            answer->workers[answer->n_workers++] = id;
            answer->names[answer->n_names++] = worker->session->name;
        }
    }
}

void slices_answer(struct slices *slices, struct session *session, const Pb__Heartbeat *heartbeat)
{
    const struct shard_config *config = slices->roster->env->config;
    /* Tokens must not queue behind ever more answers. */
    if (!heartbeat->asked_ns || channel_backlog_bytes(session->channel) > MAX_HEADER_BYTES)
        return;
    uint32_t workers[NAMED_WORKERS];
    char *names[NAMED_WORKERS];
    Pb__Slices answer = PB__SLICES__INIT;
    answer.asked_ns = heartbeat->asked_ns;
    answer.heard_ns = config->now_ns();
    answer.workers = workers;
    answer.names = names;
    struct trace_reading reading = {0};
    if (session->worker)
        read_rings(slices, session->worker, &reading);
    name_awaited(slices->roster, &reading, &answer);
    answer.lost = reading.lost;
    answer.answered_ns = config->now_ns();
    channel_send_copy(session->channel, &answer.base, reading.slices,
                      reading.count * sizeof *reading.slices);
    free(reading.slices);
}

void slices_forget(struct slices *slices, const struct worker *worker)
{
    struct slice_reader **link = find(slices, worker), *reader = *link;
    if (!reader)
        return;
    *link = reader->next;
    free(reader);
    if (!slices->readers)
        lanes_trace(slices->roster->generation->lanes, false);
}
