#include "psd/lane/pace.h"

#include "psd/lane/rule.h"

void pace_init(struct pace *pace, const struct holdings *holdings, uint32_t lane,
               uint64_t (*now_ns)(void), uint64_t (*thread_cpu_ns)(void))
{
    const Pb__Job *spec = holdings->spec;
    *pace = (struct pace){
        .holdings = holdings,
        .lane = lane,
        .thread_cpu_ns = thread_cpu_ns,
        .ledger = {.now_ns = now_ns, .quota = spec->aggregate, .blind = spec->deterministic},
    };
    for (uint32_t i = holdings->count; i-- > 0;) {
        if (rule_of(holdings->at[i].chunk)) {
            pace->pushable++;
            pace->probe = &holdings->at[i];
        }
    }
}

/* ---- Tracing */

void pace_trace(struct pace *pace, struct trace_ring *ring)
{
    pace->ring = ring;
}

static void trace_wait(const struct pace *pace)
{
    const struct ledger *ledger = &pace->ledger;
    if (pace->ring)
        trace_ring_add(pace->ring,
                       (struct lane_slice){ledger->opened_ns, ledger->last.at_ns,
                                           ledger->next_step - 1, ledger->last.worker, UINT32_MAX,
                                           .lane = (uint16_t)pace->lane, .kind = LANE_SLICE_WAIT});
}

void meter_trace_work(const struct meter *meter, const Pb__Work *work, uint64_t begin_ns,
                      bool updated)
{
    const struct pace *pace = meter->pace;
    const struct holding *holdings = pace->holdings->at;
    struct lane_slice slice = {
        .begin_ns = begin_ns,
        .end_ns = pace->ledger.now_ns(),
        .step = work->step,
        .worker = meter->account.latest.worker,
        .variable = work->n_pushes ? holdings[work->pushes[0]].chunk->variable : UINT32_MAX,
        .lane = (uint16_t)pace->lane,
        .kind = updated ? LANE_SLICE_UPDATE : LANE_SLICE_ADD,
    };
    for (size_t i = 0; i < work->n_pushes; i++) {
        slice.bytes += (uint32_t)holding_bytes(&holdings[work->pushes[i]]);
        slice.several |= holdings[work->pushes[i]].chunk->variable != slice.variable;
    }
    if (work->n_pushes > 0 || updated)
        trace_ring_add(pace->ring, slice);
}

/* ---- Meters */

static uint64_t cpu_ns(const struct pace *pace)
{
    return pace->thread_cpu_ns ? pace->thread_cpu_ns() : 0;
}

void meter_start(struct meter *meter, struct pace *pace, uint32_t worker, const char *name,
                 bool mapped)
{
    *meter = (struct meter){.pace = pace, .told_cpu_ns = cpu_ns(pace)};
    ledger_add(&pace->ledger, &meter->account, worker, name, mapped ? WAY_MEMORY : WAY_NETWORK);
}

/* An account that is not enrolled owes no step, and its deliveries are ignored. */
void meter_enroll(struct meter *meter, uint64_t first_step)
{
    if (!meter->pace->holdings->spec->async && meter->pace->pushable > 0)
        ledger_enroll(&meter->pace->ledger, &meter->account, first_step);
}

void meter_stop(struct meter *meter)
{
    if (ledger_remove(&meter->pace->ledger, &meter->account))
        trace_wait(meter->pace);
}

static void deliver(struct meter *meter, uint64_t step)
{
    if (ledger_deliver(&meter->pace->ledger, &meter->account, step, meter->pushes > 0,
                       meter->own_ns))
        trace_wait(meter->pace);
    meter->pushes = 0;
}

void meter_note_work(struct meter *meter, const Pb__Work *work)
{
    meter->own_ns = work->own_ns;
    if (work->step <= meter->step)
        return;
    if (meter->pushes > 0)
        deliver(meter, meter->step);
    deliver(meter, work->step - 1);
    meter->step = work->step;
}

void meter_note_push(struct meter *meter, const struct holding *holding, size_t size_bytes,
                     bool late)
{
    struct pace *pace = meter->pace;
    meter->traffic.gradient_bytes += size_bytes;
    pace->traffic.gradient_bytes += size_bytes;
    if (late && meter->after_late_step <= meter->step) {
        meter->late_steps++;
        meter->after_late_step = meter->step + 1;
    }
    if (holding == pace->probe) {
        meter->probed = true;
        meter->probes++;
        meter->stale_updates += *holding->updates - meter->seen_updates;
    }
    if (++meter->pushes == pace->pushable)
        deliver(meter, meter->step);
}

void meter_note_value(struct meter *meter, const struct holding *holding, size_t size_bytes)
{
    meter->traffic.value_bytes += size_bytes;
    meter->pace->traffic.value_bytes += size_bytes;
    if (size_bytes > 0 && holding == meter->pace->probe)
        meter->seen_updates = *holding->updates;
}

Pb__Delays *meter_delays(struct meter *meter, Pb__Delays *room)
{
    if (!(meter->pace->holdings->spec->async ? meter->probed : meter->account.has_news))
        return NULL;
    *room = ledger_tell(&meter->account);
    room->busy_ns = cpu_ns(meter->pace) - meter->told_cpu_ns;
    meter->told_cpu_ns += room->busy_ns;
    meter->probed = false;
    return room;
}
