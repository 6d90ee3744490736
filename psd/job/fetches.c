#include "psd/job/fetches.h"

#include <stdlib.h>

#include "proto/piece.h"

struct fetch {
    struct fetch *next;
    struct session *session;
    bool wants_snapshot, with_state;
    struct snapshot *source; /* NULL until there is one */
    uint32_t next_chunk;
    struct gather gather;
};

static struct fetch **find(struct fetches *fetches, const struct session *session)
{
    struct fetch **link = &fetches->first;
    while (*link && (*link)->session != session)
        link = &(*link)->next;
    return link;
}

void fetches_forget_session(struct fetches *fetches, const struct session *session)
{
    struct fetch **link = find(fetches, session), *fetch = *link;
    if (!fetch)
        return;
    *link = fetch->next;
    snapshot_release(fetch->source);
    free(fetch);
}

static void end(struct fetches *fetches, struct session *session, struct point point,
                const char *failure)
{
    Pb__Point where = point_message(point);
    Pb__Fetched fetched = PB__FETCHED__INIT;
    fetched.point = &where;
    fetched.failure = (char *)failure;
    session_send(session, &fetched.base);
    fetches_forget_session(fetches, session);
}

static void answer(struct fetches *fetches, struct fetch *fetch, struct snapshot *source,
                   const char *failure)
{
    if (!source || !fetch->session->channel) {
        end(fetches, fetch->session, (struct point){0}, failure);
        return;
    }
    fetch->source = snapshot_hold(source);
    fetch->wants_snapshot = false;
    if (spec_is_held(source->tensors->job.spec))
        piece_announce(source->tensors, source->tensors->part.point, false,
                       fetch->session->channel);
    channel_wake(fetch->session->channel);
}

bool fetches_send_piece(struct fetches *fetches, struct session *session)
{
    struct fetch *fetch = *find(fetches, session);
    if (!fetch || !fetch->source)
        return false;
    const struct tensors *tensors = fetch->source->tensors;
    if (fetch->next_chunk == tensors->chunk_count) {
        end(fetches, session, tensors->part.point, "");
        return true;
    }
    piece_send(tensors, fetch->next_chunk++, fetch->with_state ? tensors->array_count : 1,
               session->channel, &fetch->gather);
    return false;
}

void fetches_answer(struct fetches *fetches, struct snapshot *snapshot, const char *failure)
{
    for (struct fetch *fetch = fetches->first, *next = NULL; fetch; fetch = next) {
        next = fetch->next;
        if (fetch->wants_snapshot)
            answer(fetches, fetch, snapshot, failure);
    }
}

bool fetches_await_snapshot(const struct fetches *fetches)
{
    const struct fetch *fetch = fetches->first;
    while (fetch && !fetch->wants_snapshot)
        fetch = fetch->next;
    return fetch != NULL;
}

void fetches_loaded(struct fetches *fetches, struct session *fetcher, struct tensors *tensors,
                    const char *failure)
{
    struct snapshot *snapshot = snapshot_of_file(fetches->snapshots, tensors);
    struct fetch *fetch = *find(fetches, fetcher);
    if (fetch)
        answer(fetches, fetch, snapshot, failure ? failure : "psd is out of memory");
    snapshot_release(snapshot);
}

/* No barrier follows the end, and none is needed. */
static void answer_with_final_values(struct fetches *fetches, struct part part)
{
    if (fetches->snapshots->filling)
        return;
    bool held = spec_is_held(fetches->snapshots->generation->live->job.spec);
    bool uploaded = uploads_have(fetches->uploads, part.point);
    struct snapshot *snapshot = !held      ? snapshot_in_place(fetches->snapshots, part)
                                : uploaded ? snapshot_upon(fetches->uploads->kept, part)
                                           : NULL;
    fetches_answer(fetches, snapshot,
                   held && !uploaded ? "no worker has uploaded the final values"
                                     : "psd is out of memory");
    snapshot_release(snapshot);
}

int fetches_receive(struct fetches *fetches, struct session *session, const struct frame *frame,
                    struct error *error)
{
    const struct generation *generation = fetches->snapshots->generation;
    const Pb__Fetch *asked = frame->header;
    struct part part = part_from(asked->part);
    struct part final = generation_part(generation, generation->reached);
    struct fetch **link = find(fetches, session);
    if (*link || fetches->files->loader == session)
        return frame_unexpected(frame, error);
    struct fetch *fetch = *link = calloc(1, sizeof *fetch);
    if (!fetch)
        return error_set(error, "out of memory for its request");
    bool ended = generation->phase == PB__PHASE__ENDED;
    fetch->session = session;
    fetch->with_state = asked->part && asked->with_state;
    fetch->wants_snapshot = !asked->part || (ended && part_equal(part, final) && !part.upload);
    if (fetch->wants_snapshot && ended)
        answer_with_final_values(fetches, final);
    else if (fetch->wants_snapshot && generation->phase != PB__PHASE__READY)
        answer(fetches, fetch, NULL, "it runs no job");
    else if (fetch->wants_snapshot)
        return 0;
    else if (part.count && part_serves(uploads_part(fetches->uploads), part))
        answer(fetches, fetch, fetches->uploads->kept, "");
    else if (fetches->files->loading || !catalog_serving(&fetches->files->catalog, part))
        answer(fetches, fetch, NULL, "that file is gone, or another is being read");
    else
        files_load(fetches->files, session, part);
    return 0;
}
