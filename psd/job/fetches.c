#include "psd/job/fetches.h"

#include <stdlib.h>

#include "proto/piece.h"

struct fetch {
    struct fetch *next;
    struct session *session;
    bool wants_snapshot, with_state, with_rows;
    uint64_t step;           /* that a file is to serve for */
    struct point point;      /* of what it gets */
    struct snapshot *source; /* while its Pieces go */
    uint32_t next_chunk;
    struct gather gather;
    bool has_rows; /* which follow those */
    struct row_stream rows;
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
    row_stream_close(&fetch->rows);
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

/* False if the snapshot has none for it. */
static bool find_rows(struct fetches *fetches, struct fetch *fetch, struct snapshot *source)
{
    struct part part = source->tensors->part;
    struct cuts cuts;
    if (source->of_file)
        row_stream_from_file(&fetch->rows, part, fetch->step, !fetch->with_state);
    else if (source->rows && row_snapshot_take(source->rows, &cuts))
        row_stream_from_cuts(&fetch->rows, cuts);
    else if (source->sealed)
        row_stream_from_cuts(&fetch->rows,
                             row_snapshot_cut_now(fetches->snapshots->generation, part.point.step));
    else
        return false;
    return fetch->has_rows = true;
}

static void answer(struct fetches *fetches, struct fetch *fetch, struct snapshot *source,
                   const char *failure)
{
    if (!source || !fetch->session->channel) {
        end(fetches, fetch->session, (struct point){0}, failure);
        return;
    }
    if (fetch->with_rows && source->tensors->job.spec->n_tables > 0 &&
        !find_rows(fetches, fetch, source))
        return;
    fetch->source = snapshot_hold(source);
    fetch->point = source->tensors->part.point;
    fetch->wants_snapshot = false;
    if (spec_is_held(source->tensors->job.spec))
        piece_announce(source->tensors, source->tensors->part.point, false,
                       fetch->session->channel);
    channel_wake(fetch->session->channel);
}

bool fetches_send_piece(struct fetches *fetches, struct session *session)
{
    struct fetch *fetch = *find(fetches, session);
    if (!fetch || !(fetch->source || fetch->has_rows))
        return false;
    const struct tensors *tensors = fetch->source ? fetch->source->tensors : NULL;
    if (tensors && fetch->next_chunk < tensors->chunk_count) {
        piece_send(tensors, fetch->next_chunk++, fetch->with_state ? tensors->array_count : 1,
                   session->channel, &fetch->gather);
        return false;
    }
    bool released = fetch->source != NULL;
    snapshot_release(fetch->source);
    fetch->source = NULL;
    if (fetch->has_rows && !row_stream_send(&fetch->rows, session->channel))
        return released;
    const char *failure = fetch->rows.failure.text;
    end(fetches, session, *failure ? (struct point){0} : fetch->point, failure);
    return true;
}

void fetches_hear_more(struct fetches *fetches, struct session *session)
{
    struct fetch *fetch = *find(fetches, session);
    if (!fetch)
        return;
    row_stream_allow(&fetch->rows);
    channel_wake(session->channel);
}

void fetches_note_read(struct fetches *fetches, struct row_reading *reading, const char *failure)
{
    struct fetch *fetch = fetches->first;
    while (fetch && fetch->rows.reading != reading)
        fetch = fetch->next;
    if (!fetch) {
        row_reading_destroy(reading);
        return;
    }
    row_stream_note_read(&fetch->rows, failure);
    if (fetch->session->channel)
        channel_wake(fetch->session->channel);
}

bool fetches_read_shelves(const struct fetches *fetches)
{
    const struct fetch *fetch = fetches->first;
    while (fetch && fetch->rows.cuts.count == 0)
        fetch = fetch->next;
    return fetch != NULL;
}

void fetches_answer(struct fetches *fetches, struct snapshot *snapshot, const char *failure)
{
    for (struct fetch *fetch = fetches->first, *next = NULL; fetch; fetch = next) {
        next = fetch->next;
        if (fetch->wants_snapshot)
            answer(fetches, fetch, snapshot, failure);
    }
    if (snapshot && snapshot->rows)
        row_snapshot_drop_exports(snapshot->rows);
}

uint32_t fetches_count_waiting(const struct fetches *fetches)
{
    uint32_t count = 0;
    for (const struct fetch *fetch = fetches->first; fetch; fetch = fetch->next)
        count += fetch->wants_snapshot;
    return count;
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

static void answer_with_rows(struct fetch *fetch, struct part file)
{
    row_stream_from_file(&fetch->rows, file, fetch->step, !fetch->with_state);
    fetch->has_rows = true;
    fetch->point = file.point;
    channel_wake(fetch->session->channel);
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
    fetch->with_rows = asked->with_rows;
    fetch->step = part.point.step;
    fetch->rows.files = fetches->files;
    const struct part *file = catalog_serving(fetches->files->catalog, part);
    fetch->wants_snapshot = !asked->part || (ended && part_equal(part, final) && !part.upload);
    fetch->wants_snapshot &= !asked->only_rows;
    if (asked->only_rows && file)
        answer_with_rows(fetch, *file);
    else if (fetch->wants_snapshot && ended)
        answer_with_final_values(fetches, final);
    else if (fetch->wants_snapshot && generation->phase != PB__PHASE__READY)
        answer(fetches, fetch, NULL, "it runs no job");
    else if (fetch->wants_snapshot)
        return 0;
    else if (part.count && part_serves(uploads_part(fetches->uploads), part))
        answer(fetches, fetch, fetches->uploads->kept, "");
    else if (fetches->files->loading || !file)
        answer(fetches, fetch, NULL, "that file is gone, or another is being read");
    else
        files_load(fetches->files, session, part);
    return 0;
}
