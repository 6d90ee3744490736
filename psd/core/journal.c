#include "psd/core/lane_state.h"
#include "psd/core/shard_state.h"

#include <stdlib.h>

#define NAMED_WORKERS 64 /* in one answer */

/* ---- On a lane's thread */

static void keep(struct lane *lane, struct lane_slice slice)
{
    slice.lane = (uint16_t)lane->config.index;
    pthread_mutex_lock(&lane->journal->lock);
    lane->journal->slices[lane->journal->added++ % JOURNAL_SLICES] = slice;
    pthread_mutex_unlock(&lane->journal->lock);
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
        .kind = lane->updated ? LANE_SLICE_UPDATE : LANE_SLICE_ADD,
    };
    for (size_t i = 0; i < work->n_pushes; i++) {
        const struct chunk *chunk = lane->slots[work->pushes[i]].chunk;
        slice.bytes += chunk->count * (uint32_t)sizeof(float);
        slice.several |= chunk->variable != slice.variable;
    }
    if (work->n_pushes > 0 || lane->updated)
        keep(lane, slice);
}

void journal_note_wait(struct peer *peer)
{
    struct lane *lane = peer->lane;
    if (lane->journal)
        keep(lane,
             (struct lane_slice){lane->pace.first_ns, lane->pace.last_ns, lane->pace.next_step - 1,
                                 peer->id, UINT32_MAX, .kind = LANE_SLICE_WAIT});
}

static void start_lane(struct lane *lane, void *context UNUSED)
{
    if (lane->journal)
        return;
    lane->journal = malloc(sizeof *lane->journal);
    if (lane->journal) {
        lane->journal->added = 0;
        pthread_mutex_init(&lane->journal->lock, NULL);
    }
}

static void stop_lane(struct lane *lane, void *context UNUSED)
{
    free(lane->journal);
    lane->journal = NULL;
}

/* ---- On the shard's */

struct reading {
    struct session *session;
    struct lane_slice *slices;
    size_t count;
    uint64_t lost;
};

/* A session's first reading only finds its place. */
static void read_journal(struct reading *reading, struct journal *journal, uint64_t *cursor)
{
    pthread_mutex_lock(&journal->lock);
    uint64_t unread = reading->session->reads_journal ? journal->added - *cursor : 0;
    size_t count = min_u64(unread, JOURNAL_SLICES);
    struct lane_slice *slices =
        count ? realloc(reading->slices, (reading->count + count) * sizeof *slices) : NULL;
    reading->lost += unread - (slices ? count : 0);
    reading->slices = slices ? slices : reading->slices;
    for (uint64_t i = journal->added - count; slices && i < journal->added; i++)
        slices[reading->count++] = journal->slices[i % JOURNAL_SLICES];
    *cursor = journal->added;
    pthread_mutex_unlock(&journal->lock);
}

static void read_journals(struct reading *reading)
{
    struct session *session = reading->session;
    struct shard *shard = session->shard;
    if (!session->reads_journal)
        lanes_visit(shard, start_lane, NULL);
    for (uint32_t i = 0; i < shard->config.lane_count && shard->lanes[i]; i++) {
        if (shard->lanes[i]->journal)
            read_journal(reading, shard->lanes[i]->journal, &session->journal_cursors[i]);
    }
    session->reads_journal = true;
}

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
        read_journals(&reading);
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
