#include "libworker/trace/exchange.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libworker/trace/trace.h"
#include "proto/lane_slice.h"

static struct exchange_tracer *self_of(struct tracer *tracer)
{
    return CONTAINER_OF(tracer, struct exchange_tracer, tracer);
}

/* "BEFOREconv1.weight, ...", or `otherwise` if there is no such variable. */
static uint16_t name_variable(struct exchange_tracer *self, const char *before, uint32_t variable,
                              bool several, const char *otherwise)
{
    char name[TRACE_NAME_BYTES];
    if (variable >= self->spec->n_variables)
        return trace_name(self->trace, otherwise);
    stpcpy(stpcpy(stpcpy(name, before), self->spec->variables[variable]->name),
           several ? ", ..." : "");
    return trace_name(self->trace, name);
}

static uint16_t name_track(struct exchange_tracer *self, enum span_kind kind, uint32_t shard)
{
    static const char *const tracks[] = {
        [SPAN_JOIN] = "joins",         [SPAN_STEP] = "steps",           [SPAN_WAIT] = "waits",
        [SPAN_PUSH] = "push to shard", [SPAN_PULL] = "pull from shard",
    };
    char name[80];
    char *end = stpcpy(stpcpy(name, self->prefix), tracks[kind]);
    if (kind == SPAN_PUSH || kind == SPAN_PULL)
        snprintf(end, (size_t)(name + sizeof name - end), " %u", shard);
    return trace_name(self->trace, name);
}

static void span_ended(struct tracer *tracer, const struct span *span)
{
    struct exchange_tracer *self = self_of(tracer);
    static const char *const names[] = {
        [SPAN_JOIN] = "join", [SPAN_STEP] = "step", [SPAN_WAIT] = "wait for the shards",
        [SPAN_PUSH] = "",     [SPAN_PULL] = "",
    };
    struct slice slice = {
        .begin_ns = (int64_t)span->begin_ns,
        .end_ns = (int64_t)monotonic_ns(),
        .step = span->kind == SPAN_JOIN ? -1 : (int64_t)span->step,
        .bytes = span->bytes,
        .lane = span->shard && span->shard->lanes > 1 ? (uint8_t)(span->lane + 1) : 0,
        .numbered = span->kind == SPAN_STEP,
    };
    pthread_mutex_lock(&self->trace->lock);
    slice.track = name_track(self, span->kind, span->shard ? span->shard->index : 0);
    slice.name =
        name_variable(self, span->kind == SPAN_WAIT ? "wait for " : "", span->variable,
                      span->several, span->for_token ? "wait for a token" : names[span->kind]);
    trace_keep(self->trace, slice);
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

/* ---- The shards' slices. Nothing in them is trusted. */

static uint16_t name_wait(lw_trace *trace, const Pb__Slices *answer, uint32_t worker)
{
    char name[TRACE_NAME_BYTES];
    snprintf(name, sizeof name, "wait for worker %u", worker);
    for (size_t i = 0; i < answer->n_workers && i < answer->n_names; i++) {
        if (answer->workers[i] == worker)
            snprintf(name, sizeof name, "wait for worker %u (%s)", worker, answer->names[i]);
    }
    return trace_name(trace, name);
}

static void keep_lane_slice(struct exchange_tracer *self, const struct remote *remote,
                            const Pb__Slices *answer, const struct lane_slice *theirs)
{
    int64_t offset_ns = far_clock_latest(&self->trace->shards[remote->index].clock).offset_ns;
    if (theirs->begin_ns > theirs->end_ns || theirs->end_ns > answer->answered_ns ||
        theirs->step >= MAX_COUNTER || theirs->lane >= MAX_LANES)
        return;
    bool waits = theirs->kind == LANE_SLICE_WAIT, adds = theirs->kind == LANE_SLICE_ADD;
    struct slice slice = {
        .begin_ns = (int64_t)theirs->begin_ns - offset_ns,
        .end_ns = (int64_t)theirs->end_ns - offset_ns,
        .step = (int64_t)theirs->step,
        .bytes = theirs->bytes,
        .worker = theirs->worker,
        .name = waits ? name_wait(self->trace, answer, theirs->worker)
                      : name_variable(self, adds ? "add " : "update ", theirs->variable,
                                      theirs->several, "update"),
        .track = waits ? LANE_WAITS : LANE_WORK,
        .lane = remote->lanes > 1 ? (uint8_t)(theirs->lane + 1) : 0,
        .shard = (uint16_t)(remote->index + 1),
    };
    trace_keep(self->trace, slice);
}

static void slices_came(struct tracer *tracer, const struct remote *remote,
                        const Pb__Slices *answer, const uint8_t *payload, size_t size_bytes)
{
    struct exchange_tracer *self = self_of(tracer);
    uint64_t now_ns = monotonic_ns();
    if (remote->index >= self->trace->shard_count) /* a short list is refused once all answer */
        return;
    if (answer->asked_ns > now_ns || answer->heard_ns > answer->answered_ns ||
        answer->answered_ns >= MAX_COUNTER / 4)
        return;
    uint64_t stay_ns = min_u64(answer->answered_ns - answer->heard_ns, now_ns - answer->asked_ns);
    pthread_mutex_lock(&self->trace->lock);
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
    struct lane_slice theirs;
    for (size_t at = 0; at + sizeof theirs <= size_bytes; at += sizeof theirs) {
        memcpy(&theirs, payload + at, sizeof theirs);
        keep_lane_slice(self, remote, answer, &theirs);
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
        trace->shards = calloc(shard_count, sizeof *trace->shards);
    if (!self->prefix[0] && trace->shards) {
        trace->shard_count = shard_count;
        self->tracer.slices_came = slices_came;
    }
    for (enum span_kind kind = SPAN_JOIN; kind <= SPAN_PULL; kind++) { /* to fix their order */
        for (uint32_t shard = 0; shard < shard_count; shard++)
            name_track(self, kind, shard);
    }
    pthread_mutex_unlock(&trace->lock);
    return &self->tracer;
}
