#include "psd/job/shard_state.h"
#include <stdlib.h>
#define NAMED_WORKERS 64 /* in one answer */

static void read_rings(struct session *session, struct trace_reading *reading)
{
    struct shard *shard = session->shard;
    if (!session->reads_trace_ring)
        lanes_trace(shard, true);
    for (uint32_t i = 0; i < shard->config.lane_count; i++) {
        if (shard->rings[i])
            trace_ring_read(shard->rings[i], &session->trace_ring_cursors[i],
                            session->reads_trace_ring ? reading : NULL);
    }
    session->reads_trace_ring = true;
}

static void name_awaited(struct shard *shard, const struct trace_reading *reading,
                         Pb__Slices *answer)
{
    for (size_t i = 0; i < reading->count && answer->n_workers < NAMED_WORKERS; i++) {
        uint32_t worker = reading->slices[i].worker;
        bool wanted = reading->slices[i].kind == LANE_SLICE_WAIT;
        for (size_t j = 0; wanted && j < answer->n_workers; j++)
            wanted = answer->workers[j] != worker;
        struct session *session = wanted ? workers_find(shard, worker) : NULL;
        if (session) {
            answer->workers[answer->n_workers++] = worker;
            answer->names[answer->n_names++] = session->name;
        }
    }
}

void slices_answer(struct session *session, const Pb__Heartbeat *heartbeat)
{
    struct shard *shard = session->shard;
    /* Tokens must not queue behind ever more answers. */
    if (!heartbeat->asked_ns || channel_backlog_bytes(session->channel) > MAX_HEADER_BYTES)
        return;
    uint32_t workers[NAMED_WORKERS];
    char *names[NAMED_WORKERS];
    Pb__Slices answer = PB__SLICES__INIT;
    answer.asked_ns = heartbeat->asked_ns;
    answer.heard_ns = shard->config.now_ns();
    answer.workers = workers;
    answer.names = names;
    struct trace_reading reading = {0};
    if (session->state == SESSION_ATTACHED) {
        read_rings(session, &reading);
        name_awaited(shard, &reading, &answer);
    }
    answer.lost = reading.lost;
    answer.answered_ns = shard->config.now_ns();
    channel_send_copy(session->channel, &answer.base, reading.slices,
                      reading.count * sizeof *reading.slices);
    free(reading.slices);
}

void slices_leave(struct session *session)
{
    bool last = session->reads_trace_ring;
    session->reads_trace_ring = false;
    for (struct session *other = session->shard->sessions; last && other; other = other->next)
        last = !other->reads_trace_ring;
    if (last)
        lanes_trace(session->shard, false);
}
