#include "psd/job/slices.h"

#include <stdlib.h>

#define NAMED_WORKERS 64 /* in one answer */

/* A worker's first reading only finds its place. The caller frees the spans. */
static struct span *read_ring(struct slices *slices, struct slice_reader *reader, size_t *count,
                              uint64_t *lost)
{
    struct lanes *lanes = slices->roster->generation->lanes;
    if (!slices->ring && (slices->ring = trace_ring_create(lanes->count)))
        lanes_trace(lanes, slices->ring);
    if (!slices->ring)
        return NULL;
    uint64_t before = reader->cursor;
    struct span *spans = trace_ring_read(slices->ring, &reader->cursor, count);
    if (reader->reads)
        *lost = reader->cursor - before - *count;
    else
        *count = 0;
    slices->readers += !reader->reads;
    reader->reads = true;
    return spans;
}

static void name_awaited(const struct roster *roster, const struct span *spans, size_t count,
                         Pb__Slices *answer)
{
    for (size_t i = 0; i < count && answer->n_workers < NAMED_WORKERS; i++) {
        uint32_t id = spans[i].worker;
        bool wanted = spans[i].kind == SPAN_LANE_WAIT;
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
    size_t count = 0;
    struct span *spans =
        session->worker ? read_ring(slices, &session->worker->reader, &count, &answer.lost) : NULL;
    name_awaited(slices->roster, spans, count, &answer);
    answer.answered_ns = config->now_ns();
    channel_send_copy(session->channel, &answer.base, spans, count * sizeof *spans);
    free(spans);
}

void slices_forget(struct slices *slices, const struct worker *worker)
{
    if (!worker->reader.reads || --slices->readers > 0)
        return;
    lanes_trace(slices->roster->generation->lanes, NULL);
    free(slices->ring);
    slices->ring = NULL;
}
