/* A probe times the work on one stream, for one track of --trace. It has one user at a time, as the
 * stream has. A NULL probe does nothing, and is what there is without a trace. */
#pragma once

#include "trainer/backend/backend.h"

#define PROBE_NAME_BYTES 200

struct probe {
    void (*mark)(struct probe *probe, struct stream *stream, const char *name);
};

/* A slice begins when the work now on the stream is done. Never during a recording. */
static inline void probe_begin(struct probe *probe, struct stream *stream)
{
    if (probe)
        probe->mark(probe, stream, NULL);
}

/* The work since the last call of either function is a slice of this name, and another begins. */
static inline void probe_end(struct probe *probe, struct stream *stream, const char *name)
{
    if (probe)
        probe->mark(probe, stream, name);
}
