/* Sends a snapshot or a checkpoint's file to psctl, or to a worker that deals it anew. */
#include "psd/job/shard_state.h"

static void end_fetch(struct session *session, struct point point, const char *failure)
{
    Pb__Point where = point_message(point);
    Pb__Fetched fetched = PB__FETCHED__INIT;
    fetched.point = &where;
    fetched.failure = (char *)failure;
    channel_send(session->channel, &fetched.base);
    struct snapshot *source = session->fetch.source;
    session->fetch.source = NULL;
    session->fetch.wants_snapshot = false;
    snapshot_release(source);
}

static void begin_fetch(struct session *session, struct snapshot *source)
{
    source->holders++;
    session->fetch.source = source;
    session->fetch.wants_snapshot = false;
    session->fetch.next_chunk = 0;
    channel_wake(session->channel);
}

bool fetches_send_piece(struct session *session)
{
    struct fetch *fetch = &session->fetch;
    if (!fetch->source)
        return false;
    const struct tensors *tensors = fetch->source->tensors;
    if (fetch->next_chunk == tensors->chunk_count) {
        end_fetch(session, tensors->part.point, "");
        return true;
    }
    piece_send(tensors, fetch->next_chunk++, fetch->with_state ? tensors->array_count : 1,
               session->channel, &fetch->gather);
    return false;
}

void fetches_answer(struct shard *shard, struct snapshot *snapshot, const char *failure)
{
    for (struct session *session = shard->sessions; session; session = session->next) {
        if (session->fetch.wants_snapshot && snapshot)
            begin_fetch(session, snapshot);
        else if (session->fetch.wants_snapshot)
            end_fetch(session, (struct point){0}, failure);
    }
}

bool fetches_await_snapshot(const struct shard *shard)
{
    for (const struct session *session = shard->sessions; session; session = session->next) {
        if (session->fetch.wants_snapshot)
            return true;
    }
    return false;
}

void fetches_load(struct session *session, struct part wanted)
{
    struct shard *shard = session->shard;
    const struct part *file = catalog_serving(&shard->catalog, wanted);
    struct part part = file ? *file : wanted;
    shard->loading = true;
    shard->loading_part = part;
    shard->loader = session;
    shard->config.disk->load(shard->config.disk, part);
}

void fetches_loaded(struct shard *shard, struct session *fetcher, struct tensors *tensors,
                    const char *failure)
{
    struct snapshot *snapshot = snapshot_of(shard, tensors, SNAPSHOT_OF_FILE);
    if (fetcher && snapshot)
        begin_fetch(fetcher, snapshot);
    else if (fetcher)
        end_fetch(fetcher, (struct point){0}, failure ? failure : "psd is out of memory");
    snapshot_release(snapshot);
}

/* No barrier follows the end, and none is needed. */
static void fetch_final_values(struct session *session)
{
    struct shard *shard = session->shard;
    session->fetch.wants_snapshot = true;
    if (shard->job.snapshot)
        return;
    struct snapshot *snapshot = snapshot_in_place(shard, shard_part(shard, shard->job.reached));
    if (snapshot)
        snapshot_seal(snapshot);
    fetches_answer(shard, snapshot, "psd is out of memory");
    snapshot_release(snapshot);
}

int fetches_receive(struct session *session, const struct frame *frame, struct error *error)
{
    struct shard *shard = session->shard;
    const Pb__Fetch *fetch = frame->header;
    struct part part = part_from(fetch->part);
    if (session->fetch.source || session->fetch.wants_snapshot || shard->loader == session)
        return frame_unexpected(frame, error);
    session->fetch.with_state = fetch->part && fetch->with_state;
    if (shard->phase == PB__PHASE__ENDED &&
        (!fetch->part || part_equal(part, shard_part(shard, shard->job.reached))))
        fetch_final_values(session);
    else if (!fetch->part && shard->phase == PB__PHASE__READY)
        session->fetch.wants_snapshot = true;
    else if (!fetch->part)
        end_fetch(session, (struct point){0}, "it runs no job");
    else if (shard->loading || !catalog_serving(&shard->catalog, part))
        end_fetch(session, (struct point){0}, "that file is gone, or another is being read");
    else
        fetches_load(session, part);
    return 0;
}
