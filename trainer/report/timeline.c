/* A device that runs behind the host is timed by events on its stream. They are read long after
 * they were queued, so that the host does not wait for them. */
#include "trainer/report/timeline.h"

#include "proto/base/error.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MARKS 512
#define SHORTEST_SLICE_NS                                                                          \
    1000 /* Perfetto draws one of no length as an arrow, on a row of its own */

/* A device's clock is compared with the host's this often, which drains the stream. The two drift
 * apart, and CUDA gives a gap as a float. */
#define ANCHOR_PERIOD_NS 10000000000
#define ANCHOR_TRIES 3

struct mark {
    struct event *event;
    char name[PROBE_NAME_BYTES]; /* of the slice that it ends; empty if it only begins one */
};

struct track {
    struct probe probe;
    lw_trace *trace;
    char name[80];
    int64_t begin_ns; /* of the open slice */

    struct device *device;
    bool broken; /* the device has failed, and the training loop will say so */
    struct event *anchor;
    uint64_t anchor_ns;
    uint64_t queued, read;
    struct mark marks[]; /* a ring */
};

static void pass(struct track *track, const char *name, int64_t at_ns)
{
    if (name && at_ns - track->begin_ns >= SHORTEST_SLICE_NS)
        lw_trace_add(track->trace, track->name, name, track->begin_ns, at_ns);
    track->begin_ns = at_ns;
}

static void mark_on_host(struct probe *probe, UNUSED struct stream *stream, const char *name)
{
    pass((struct track *)probe, name, (int64_t)monotonic_ns());
}

static void read_marks(struct track *track, uint64_t end)
{
    const struct backend *backend = track->device->backend;
    struct error ignored;
    for (; track->read < end && !track->broken; track->read++) {
        const struct mark *mark = &track->marks[track->read % MARKS];
        int64_t gap_ns = -1;
        if (backend->event_finish(mark->event, &ignored) == 0)
            gap_ns = backend->timer_gap_ns(track->anchor, mark->event);
        track->broken = gap_ns < 0;
        if (!track->broken)
            pass(track, mark->name[0] ? mark->name : NULL, (int64_t)track->anchor_ns + gap_ns);
    }
}

/* The first try waits for the stream. On an idle one, an event is done within microseconds, unless
 * this thread is interrupted. */
static void drop_anchor(struct track *track, struct stream *stream)
{
    static const uint64_t prompt_ns = 100000;
    const struct backend *backend = track->device->backend;
    struct error ignored;
    read_marks(track, track->queued);
    for (int i = 0; i < ANCHOR_TRIES && !track->broken; i++) {
        uint64_t before_ns = monotonic_ns();
        backend->event_record(track->anchor, stream);
        track->broken = backend->event_finish(track->anchor, &ignored) < 0;
        track->anchor_ns = monotonic_ns();
        if (track->anchor_ns - before_ns < prompt_ns)
            break;
    }
}

static void mark_on_device(struct probe *probe, struct stream *stream, const char *name)
{
    struct track *track = (struct track *)probe;
    const struct backend *backend = track->device->backend;
    if (!name && (!track->anchor_ns || monotonic_ns() - track->anchor_ns > ANCHOR_PERIOD_NS))
        drop_anchor(track, stream);
    if (track->queued - track->read == MARKS)
        read_marks(track, track->read + 1);
    if (track->broken)
        return;
    struct mark *mark = &track->marks[track->queued++ % MARKS];
    snprintf(mark->name, sizeof mark->name, "%s", name ? name : "");
    backend->event_record(mark->event, stream);
}

static struct track *open_track(const struct timeline *timeline, const char *what, size_t marks)
{
    struct track *track =
        timeline->trace ? calloc(1, sizeof *track + marks * sizeof *track->marks) : NULL;
    if (!track)
        return NULL;
    const struct backend *backend = timeline->device->backend;
    track->probe.mark = mark_on_host;
    track->trace = timeline->trace;
    snprintf(track->name, sizeof track->name, "%s %d: %s",
             backend_is_emulated(backend) ? "emulated compute" : backend->name, timeline->number,
             what);
    lw_trace_add(track->trace, track->name, NULL, 0, 0);
    return track;
}

struct probe *timeline_host_probe(const struct timeline *timeline, const char *what)
{
    return (struct probe *)open_track(timeline, what, 0);
}

struct probe *timeline_probe(const struct timeline *timeline, const char *what)
{
    const struct backend *backend = timeline->device->backend;
    if (!backend->timer_create)
        return timeline_host_probe(timeline, what);
    struct track *track = open_track(timeline, what, MARKS);
    if (!track)
        return NULL;
    struct error ignored;
    track->probe.mark = mark_on_device;
    track->device = timeline->device;
    track->anchor = backend->timer_create(track->device, &ignored);
    track->broken = !track->anchor;
    for (size_t i = 0; i < MARKS && !track->broken; i++) {
        track->marks[i].event = backend->timer_create(track->device, &ignored);
        track->broken = !track->marks[i].event;
    }
    return &track->probe;
}

void timeline_close_probe(struct probe *probe)
{
    struct track *track = (struct track *)probe;
    if (track && track->device) {
        read_marks(track, track->queued);
        for (size_t i = 0; i < MARKS; i++)
            track->device->backend->event_destroy(track->marks[i].event);
        track->device->backend->event_destroy(track->anchor);
    }
    free(track);
}
