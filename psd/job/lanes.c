/* Calls from a shard into its lanes, each on the lane's own thread. None is on the hot path. */
#include "proto/pages.h"
#include "psd/job/shard_state.h"

struct call {
    struct shard *shard;
    uint32_t index;
    struct lane **lane;
    void (*run)(struct call *call);

    uint32_t worker;
    bool failed;
    const char *name;
    struct channel *channel;
    struct error *reason;
    const Pb__Roster *roster;
    const struct barrier *barrier;
    struct tensors *copy;
    enum snapshot_state state;
    struct point *point;
    struct session *session;
    struct traffic *traffic;
    void (*report)(void *, const struct peer_report *);
    void (*visit)(struct lane *, void *);
    void *context;
};

static void run_call(void *argument)
{
    struct call *call = argument;
    call->run(call);
}

static void on_one(struct shard *shard, uint32_t index, void (*run)(struct call *),
                   struct call *call)
{
    call->shard = shard;
    call->index = index;
    call->lane = &shard->lanes[index];
    call->run = run;
    shard->config.host->on_lane(shard->config.host, index, run_call, call);
}

static void on_each(struct shard *shard, void (*run)(struct call *), struct call *call)
{
    for (uint32_t i = 0; i < shard->config.lane_count && shard->lanes[i]; i++)
        on_one(shard, i, run, call);
}

static void wake_shard(void *context)
{
    struct shard_host *host = context;
    host->wake(host);
}

static void start(struct call *call)
{
    const struct shard *shard = call->shard;
    *call->lane = lane_create(&(struct lane_config){
        .live = shard->live,
        .narrowed = shard->narrowed,
        .index = call->index,
        .lane_count = shard->config.lane_count,
        .log = shard->log,
        .now_ns = shard->config.now_ns,
        .thread_cpu_ns = shard->config.thread_cpu_ns,
        .wake = wake_shard,
        .context = shard->config.host,
    });
    call->failed = !*call->lane;
}

bool lanes_start(struct shard *shard)
{
    struct call call = {0};
    if (shard->live->job.spec->wire) {
        shard->narrowed = pages_alloc(shard->live->elements * sizeof *shard->narrowed);
        call.failed = !shard->narrowed;
    }
    for (uint32_t i = 0; i < shard->config.lane_count && !call.failed; i++)
        on_one(shard, i, start, &call);
    if (call.failed)
        lanes_stop(shard);
    return !call.failed;
}

static void stop(struct call *call)
{
    traffic_add(&call->shard->counts.traffic, lane_traffic(*call->lane));
    lane_destroy(*call->lane);
    *call->lane = NULL;
}

void lanes_stop(struct shard *shard)
{
    lanes_trace(shard, false);
    on_each(shard, stop, &(struct call){0});
    if (shard->narrowed)
        pages_free(shard->narrowed, shard->live->elements * sizeof *shard->narrowed);
    shard->narrowed = NULL;
}

static void attach(struct call *call)
{
    struct shard_host *host = call->shard->config.host;
    struct channel *channel = host->move(host, call->index, call->channel);
    call->failed = !channel || !lane_attach(*call->lane, call->worker, call->name, channel);
}

bool lanes_attach(struct shard *shard, uint32_t lane, const struct session *worker,
                  struct channel *channel)
{
    struct call call = {.worker = worker->worker, .name = worker->name, .channel = channel};
    on_one(shard, lane, attach, &call);
    return !call.failed;
}

static void detach(struct call *call)
{
    struct peer_report last = {0};
    lane_detach(*call->lane, call->session->worker, call->session->expulsion, &last);
    report_merge(call->session, &last);
}

void lanes_detach(struct session *session)
{
    on_each(session->shard, detach, &(struct call){.session = session});
}

static void take_loss(struct call *call)
{
    if (call->worker)
        return;
    struct peer_report last;
    call->worker = lane_take_loss(*call->lane, call->reason, &last);
    struct session *session = call->worker ? workers_find(call->shard, call->worker) : NULL;
    if (session)
        report_merge(session, &last);
}

uint32_t lanes_take_loss(struct shard *shard, struct error *reason)
{
    struct call call = {.reason = reason};
    on_each(shard, take_loss, &call);
    return call.worker;
}

static void set_roster(struct call *call)
{
    lane_set_roster(*call->lane, call->roster);
}

void lanes_set_roster(struct shard *shard, const Pb__Roster *roster)
{
    on_each(shard, set_roster, &(struct call){.roster = roster});
}

static void give_barrier(struct call *call)
{
    /* No worker has heard of a barrier that the shard gives itself. */
    uint64_t serial = call->barrier->serial == OWN_SERIAL ? 0 : call->barrier->serial;
    lane_barrier(*call->lane, serial, call->barrier->point, call->copy);
}

void lanes_barrier(struct shard *shard, const struct barrier *barrier, struct tensors *copy)
{
    on_each(shard, give_barrier, &(struct call){.barrier = barrier, .copy = copy});
}

static void check_snapshot(struct call *call)
{
    lane_copy_some(*call->lane);
    enum snapshot_state state = lane_snapshot_state(*call->lane);
    if (call->state != SNAPSHOT_PENDING && state != SNAPSHOT_WHOLE)
        call->state = state;
}

enum snapshot_state lanes_snapshot_state(struct shard *shard)
{
    struct call call = {.state = SNAPSHOT_WHOLE};
    on_each(shard, check_snapshot, &call);
    return call.state;
}

static void seal(struct call *call)
{
    lane_seal(*call->lane, call->shard->seals > 0);
}

void lanes_seal(struct shard *shard)
{
    on_each(shard, seal, &(struct call){0});
}

static void destroy_tensors(struct call *call)
{
    tensors_destroy(call->copy);
}

void lanes_destroy_tensors(struct shard *shard, struct tensors *tensors)
{
    if (tensors)
        on_one(shard, 0, destroy_tensors, &(struct call){.copy = tensors});
}

static void progress(struct call *call)
{
    lane_progress(*call->lane, call->point);
}

void lanes_progress(struct shard *shard, struct point *point)
{
    on_each(shard, progress, &(struct call){.point = point});
}

static void add_traffic(struct call *call)
{
    traffic_add(call->traffic, lane_traffic(*call->lane));
}

void lanes_add_traffic(struct shard *shard, struct traffic *sum)
{
    on_each(shard, add_traffic, &(struct call){.traffic = sum});
}

static void report_peers(struct call *call)
{
    lane_report(*call->lane, call->report, call->context);
}

void lanes_report(struct shard *shard, void (*report)(void *, const struct peer_report *),
                  void *context)
{
    on_each(shard, report_peers, &(struct call){.report = report, .context = context});
}

static void visit_lane(struct call *call)
{
    call->visit(*call->lane, call->context);
}

void lanes_visit(struct shard *shard, void (*visit)(struct lane *, void *context), void *context)
{
    on_each(shard, visit_lane, &(struct call){.visit = visit, .context = context});
}

static void trace(struct call *call)
{
    struct trace_ring **ring = &call->shard->rings[call->index];
    if (call->failed) {
        trace_ring_destroy(*ring);
        *ring = NULL;
    } else if (!*ring) {
        *ring = trace_ring_create();
    }
    lane_trace(*call->lane, *ring);
}

void lanes_trace(struct shard *shard, bool on)
{
    on_each(shard, trace, &(struct call){.failed = !on});
}
