#include "psd/lane/pace.h"

#include "psd/lane/rule.h"

void pace_init(struct pace *pace, const struct holdings *holdings, uint32_t lane,
               uint64_t (*now_ns)(void), uint64_t (*thread_cpu_ns)(void))
{
    const Pb__Job *spec = holdings->spec;
    *pace = (struct pace){
        .holdings = holdings,
        .thread_cpu_ns = thread_cpu_ns,
        .ledger = {.now_ns = now_ns,
                   .quota = spec->aggregate,
                   .blind = spec->deterministic,
                   .lane = (uint16_t)lane},
    };
    for (uint32_t i = holdings->count; i-- > 0;) {
        if (rule_of(holdings->at[i].chunk)) {
            pace->pushable++;
            pace->probe = &holdings->at[i];
        }
    }
}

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

static void deliver(struct meter *meter, uint64_t step)
{
    ledger_deliver(&meter->pace->ledger, &meter->account, step, meter->pushes > 0, meter->own_ns);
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

void meter_trace_work(const struct meter *meter, const Pb__Work *work, uint64_t begin_ns,
                      bool updated)
{
    const struct ledger *ledger = &meter->pace->ledger;
    struct span span = {begin_ns,
                        ledger->now_ns(),
                        work->step,
                        meter->account.latest.worker,
                        NO_VARIABLE,
                        .lane = ledger->lane,
                        .kind = updated ? SPAN_UPDATE : SPAN_ADD};
    for (size_t i = 0; i < work->n_pushes; i++)
        span_add_chunk(&span, meter->pace->holdings->at[work->pushes[i]].chunk);
    if (work->n_pushes > 0 || updated)
        trace_ring_add(ledger->ring, span);
}

void meter_note_push(struct meter *meter, const struct holding *holding, size_t size_bytes,
                     bool late)
{
    Pb__WorkerReport *counts = &meter->account.counts;
    counts->gradient_bytes += size_bytes;
    if (late && meter->after_late_step <= meter->step) {
        counts->late++;
        meter->after_late_step = meter->step + 1;
    }
    if (holding == meter->pace->probe) {
        meter->probed = true;
        counts->probes++;
        counts->stale_updates += *holding->updates - meter->seen_updates;
    }
    if (++meter->pushes == meter->pace->pushable)
        deliver(meter, meter->step);
}

void meter_note_value(struct meter *meter, const struct holding *holding, size_t size_bytes)
{
    meter->account.counts.value_bytes += size_bytes;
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
