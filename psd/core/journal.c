#include "psd/core/lane_state.h"
#include "psd/core/shard_state.h"

#include <stdlib.h>

#define NAMED_WORKERS 64 /* in one answer */

/* ---- On a lane's thread */

static void keep(struct lane *lane, struct lane_slice slice)
{
    slice.lane = (uint16_t)lane->config.index;
    lane->journal.slices[lane->journal.added++ % JOURNAL_SLICES] = slice;
}

void journal_note_work(struct peer *peer, const Pb__Work *work, uint64_t begin_ns)
{
    struct lane *lane = peer->lane;
    struct lane_slice slice = {
        .begin_ns = begin_ns,
        .end_ns = lane->config.now_ns(),
        .step = work->step,
        .worker = peer->id,
        .variable = work->n_pushes ? lane->slots[work->pushes[0]].chunk->variable : UINT32_MAX,
        .kind = lane->journal.updated ? LANE_SLICE_UPDATE : LANE_SLICE_ADD,
    };
    for (size_t i = 0; i < work->n_pushes; i++) {
        const struct chunk *chunk = lane->slots[work->pushes[i]].chunk;
        slice.bytes += chunk->count * (uint32_t)sizeof(float);
        slice.several |= chunk->variable != slice.variable;
    }
    if (work->n_pushes > 0 || lane->journal.updated)
        keep(lane, slice);
}

void journal_note_wait(struct peer *peer)
{
    struct lane *lane = peer->lane;
    if (lane->journal.slices)
        keep(lane,
             (struct lane_slice){lane->pace.first_ns, lane->pace.last_ns, lane->pace.next_step - 1,
                                 peer->id, UINT32_MAX, .kind = LANE_SLICE_WAIT});
}

struct reading {
    struct session *session;
    struct lane_slice *slices;
    size_t count;
    uint64_t lost;
};

static void read_lane(struct lane *lane, void *context)
{
    struct reading *reading = context;
    struct journal *journal = &lane->journal;
    uint64_t *cursor = &reading->session->journal_cursors[lane->config.index];
    if (!journal->slices)
        journal->slices = malloc(JOURNAL_SLICES * sizeof *journal->slices);
    uint64_t unread = reading->session->reads_journal ? journal->added - *cursor : 0;
    size_t count = min_u64(unread, JOURNAL_SLICES);
    struct lane_slice *slices =
        count ? realloc(reading->slices, (reading->count + count) * sizeof *slices) : NULL;
    reading->lost += unread - (slices ? count : 0);
    *cursor = journal->added;
    if (!slices)
        return;
    reading->slices = slices;
    for (uint64_t i = journal->added - count; i < journal->added; i++)
        slices[reading->count++] = journal->slices[i % JOURNAL_SLICES];
}

static void stop_lane(struct lane *lane, void *context UNUSED)
{
    free(lane->journal.slices);
    lane->journal.slices = NULL;
}

/* ---- On the shard's */

static void name_awaited(const struct reading *reading, Pb__Slices *answer)
{
    for (size_t i = 0; i < reading->count && answer->n_workers < NAMED_WORKERS; i++) {
        uint32_t worker = reading->slices[i].worker;
        bool wanted = reading->slices[i].kind == LANE_SLICE_WAIT;
        for (size_t j = 0; wanted && j < answer->n_workers; j++)
            wanted = answer->workers[j] != worker;
        struct session *session = wanted ? workers_find(reading->session->shard, worker) : NULL;
        if (session) {
            answer->workers[answer->n_workers++] = worker;
            answer->names[answer->n_names++] = session->name;
        }
    }
}

void journal_answer(struct session *session, const Pb__Heartbeat *heartbeat)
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
    struct reading reading = {.session = session};
    if (session->state == SESSION_ATTACHED) {
        lanes_visit(shard, read_lane, &reading);
        session->reads_journal = true;
        name_awaited(&reading, &answer);
    }
    answer.lost = reading.lost;
    answer.answered_ns = shard->config.now_ns();
    channel_send_copy(session->channel, &answer.base, reading.slices,
                      reading.count * sizeof *reading.slices);
    free(reading.slices);
}

void journal_leave(struct session *session)
{
    bool last = session->reads_journal;
    session->reads_journal = false;
    for (struct session *other = session->shard->sessions; last && other; other = other->next)
        last = !other->reads_journal;
    if (last)
        lanes_visit(session->shard, stop_lane, NULL);
}
