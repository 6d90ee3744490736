#include "libworker/trace/exchange.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/trace/trace.h"

/* A slice of a variable is named "BEFOREconv1.weight, ...", and any other `plain`. */
static const struct {
    const char *track, *before, *plain;
} kinds[SPAN_KINDS] = {
    [SPAN_JOIN] = {"joins", "", "join"},
    [SPAN_STEP] = {"steps", "", "step"},
    [SPAN_WAIT] = {"waits", "wait for ", "wait for the shards"},
    [SPAN_TOKEN_WAIT] = {"waits", "", "wait for a token"},
    [SPAN_PUSH] = {"push to shard", "", "collective"},
    [SPAN_PULL] = {"pull from shard", "", "collective"},
    [SPAN_ADD] = {"work", "add ", "update"},
    [SPAN_UPDATE] = {"work", "update ", "update"},
    [SPAN_LOOKUP] = {"work", "look up ", "look up"},
    [SPAN_LANE_WAIT] = {"waits", "", ""},
};

static struct exchange_tracer *self_of(struct tracer *tracer)
{
    return CONTAINER_OF(tracer, struct exchange_tracer, tracer);
}

/* `answer` is the one that brought a lane's span. */
static uint16_t name_span(struct exchange_tracer *self, const struct span *span,
                          const Pb__Slices *answer)
{
    char name[TRACE_NAME_BYTES];
    if (span->kind == SPAN_LANE_WAIT) {
        snprintf(name, sizeof name, "wait for worker %u", span->worker);
        for (size_t i = 0; i < answer->n_workers && i < answer->n_names; i++) {
            if (answer->workers[i] == span->worker)
                snprintf(name, sizeof name, "wait for worker %u (%s)", span->worker,
                         answer->names[i]);
        }
    } else if (span->variable < self->spec->n_variables + self->spec->n_tables) {
        char *end = stpcpy(name, kinds[span->kind].before);
        stpcpy(stpcpy(end, spec_name(self->spec, span->variable)), span->several ? ", ..." : "");
    } else {
        return trace_name(self->trace, kinds[span->kind].plain);
    }
    return trace_name(self->trace, name);
}

static uint16_t name_track(struct exchange_tracer *self, enum span_kind kind, uint32_t shard)
{
    char name[80];
    char *end = stpcpy(stpcpy(name, self->prefix), kinds[kind].track);
    if (kind == SPAN_PUSH || kind == SPAN_PULL)
        snprintf(end, (size_t)(name + sizeof name - end), " %u", shard);
    return trace_name(self->trace, name);
}

/* With the lock held. A lane's span comes with its answer, and is timed by its shard's clock. */
static void keep(struct exchange_tracer *self, const struct span *span, const struct remote *shard,
                 const Pb__Slices *answer)
{
    lw_trace *trace = self->trace;
    int64_t ahead_ns = answer ? far_clock_latest(&trace->shards[shard->index].clock).offset_ns : 0;
    struct slice slice = {
        .begin_ns = (int64_t)span->begin_ns - ahead_ns,
        .end_ns = (int64_t)span->end_ns - ahead_ns,
        .step = span->kind == SPAN_JOIN ? -1 : (int64_t)span->step,
        .bytes = span->bytes,
        .worker = span->worker,
        .name = name_span(self, span, answer),
        .track = name_track(self, span->kind, shard ? shard->index : 0),
        .shard = answer ? (uint16_t)(shard->index + 1) : 0,
        .lane = shard && shard->lanes > 1 ? (uint8_t)(span->lane + 1) : 0,
        .numbered = span->kind == SPAN_STEP,
    };
    trace_keep(trace, slice);
}

static void span_ended(struct tracer *tracer, const struct span *span, const struct remote *shard)
{
    struct exchange_tracer *self = self_of(tracer);
    pthread_mutex_lock(&self->trace->lock);
    keep(self, span, shard, NULL);
    pthread_mutex_unlock(&self->trace->lock);
}

static void joined(struct tracer *tracer, uint32_t worker, struct point point)
{
    lw_trace *trace = self_of(tracer)->trace;
    if (!tracer->slices_came)
        return;
    pthread_mutex_lock(&trace->lock);
    trace->worker = worker;
    trace->job = point.job;
    trace->generation = point.generation;
    pthread_mutex_unlock(&trace->lock);
}

/* Nothing in them is trusted. */
static void slices_came(struct tracer *tracer, const struct remote *remote,
                        const Pb__Slices *answer, const uint8_t *payload, size_t size_bytes)
{
    struct exchange_tracer *self = self_of(tracer);
    uint64_t now_ns = monotonic_ns();
    /* A short list is refused once all answer. */
    if (remote->index >= (remote->post.set ? MAX_MEMBERS : self->trace->shard_count))
        return;
    if (answer->asked_ns > now_ns || answer->heard_ns > answer->answered_ns ||
        answer->answered_ns >= MAX_COUNTER / 4)
        return;
    uint64_t stay_ns = min_u64(answer->answered_ns - answer->heard_ns, now_ns - answer->asked_ns);
    pthread_mutex_lock(&self->trace->lock);
    self->trace->shard_count = (uint32_t)max_u64(self->trace->shard_count, remote->index + 1);
    struct traced_shard *shard = &self->trace->shards[remote->index];
    if (shard->instance != remote->instance || shard->clock.count == 0) {
        char name[TRACE_NAME_BYTES];
        snprintf(name, sizeof name, "shard %u (%.256s)", remote->index,
                 remote->address.local ? "embedded" : remote->address.text);
        *shard = (struct traced_shard){remote->instance, trace_name(self->trace, name),
                                       .lost = shard->lost};
    }
    far_clock_note(&shard->clock, (int64_t)answer->asked_ns, (int64_t)answer->heard_ns,
                   (int64_t)(now_ns - stay_ns));
    shard->lost += answer->lost;
    struct span theirs;
    for (size_t at = 0; at + sizeof theirs <= size_bytes; at += sizeof theirs) {
        memcpy(&theirs, payload + at, sizeof theirs);
        if (theirs.kind >= SPAN_ADD && theirs.kind < SPAN_KINDS && theirs.lane < MAX_LANES &&
            theirs.begin_ns <= theirs.end_ns && theirs.end_ns <= answer->answered_ns &&
            theirs.step < MAX_COUNTER)
            keep(self, &theirs, remote, answer);
    }
    pthread_mutex_unlock(&self->trace->lock);
}

struct tracer *exchange_tracer_start(struct exchange_tracer *self, const Pb__Job *spec,
                                     uint32_t shard_count)
{
    lw_trace *trace = self->trace;
    if (!trace)
        return NULL;
    self->spec = spec;
    self->tracer = (struct tracer){monotonic_ns, span_ended, joined, NULL};
    pthread_mutex_lock(&trace->lock);
    if (trace->worker_count++ > 0)
        snprintf(self->prefix, sizeof self->prefix, "#%u ", trace->worker_count);
    else
        trace->shards = calloc(max_u64(shard_count, MAX_MEMBERS), sizeof *trace->shards);
    if (!self->prefix[0] && trace->shards) {
        trace->shard_count = shard_count;
        self->tracer.slices_came = slices_came;
    }
    name_track(self, SPAN_ADD, 0); /* to fix the order of tracks */
    for (enum span_kind kind = SPAN_JOIN; kind <= SPAN_PULL; kind++) {
        for (uint32_t shard = 0; shard < shard_count; shard++)
            name_track(self, kind, shard);
    }
    pthread_mutex_unlock(&trace->lock);
    return &self->tracer;
}
