#include "psd/job/watch.h"

#include "psd/job/callers.h"

#define RATE_WINDOW_MS 3000.0

const uint32_t step_bucket_ms[STEP_BUCKETS - 1] = {
    1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000, 300000};

static uint64_t now_ns(const struct watches *watches)
{
    return watches->roster->env->config->now_ns();
}

void watches_start(struct watches *watches)
{
    const Pb__Job *spec = watches->roster->queue->spec;
    watches->ledger = (struct ledger){watches->roster->env->config->now_ns, .slack = 0};
    if (spec->async)
        watches->ledger.slack = spec->max_staleness ? spec->max_staleness - 1 : NEVER;
}

void watches_clear(struct watches *watches)
{
    watches->opened_ns = 0;
    watches->earlier = watches->gone;
}

/* ---- What the token queue sees */

static void count_step(struct watches *watches, uint64_t began_ns)
{
    uint64_t duration_ns = now_ns(watches) - began_ns;
    size_t bucket = 0;
    while (bucket < STEP_BUCKETS - 1 && duration_ns > step_bucket_ms[bucket] * (uint64_t)1000000)
        bucket++;
    watches->steps[bucket]++;
    watches->step_ns += duration_ns;
}

static void close_step(struct watches *watches)
{
    if (watches->opened_ns)
        count_step(watches, watches->opened_ns);
    watches->opened_ns = 0;
}

static bool keeps_ledger(const struct queue *queue)
{
    return queue && (queue->spec->async || queue->spec->deterministic || spec_is_held(queue->spec));
}

void watches_note_opening(struct watches *watches)
{
    const struct queue *queue = watches->roster->queue;
    close_step(watches);
    if (!queue->spec->async)
        watches->opened_ns = now_ns(watches);
    for (uint32_t i = 0; keeps_ledger(queue) && watches->ledger.enrolled < queue->rostered &&
                         i < queue->member_count;
         i++) {
        struct member *member = queue->members[i];
        if (member->first_step != NO_STEP)
            ledger_enroll(&watches->ledger, &worker_of(member)->watch->account,
                          queue_progress(queue, member));
    }
}

/* To ask for a token is to deliver the last. */
void watches_note_ask(struct watches *watches, struct worker *worker, uint64_t own_ns)
{
    const struct queue *queue = watches->roster->queue;
    struct account *account = &worker->watch->account;
    bool ends_batch = queue->spec->async && worker->member.tickets[0].valid;
    uint64_t done = queue_progress(queue, &worker->member) + ends_batch;
    if (ends_batch)
        count_step(watches, account->began_ns);
    if (done > 0)
        ledger_deliver(&watches->ledger, account, done - 1, true, own_ns);
}

Pb__Delays *watches_note_answer(struct watches *watches, struct worker *worker, bool last,
                                Pb__Delays *room)
{
    const struct queue *queue = watches->roster->queue;
    if (last)
        close_step(watches);
    if (queue->spec->async) /* whoever asked last has set this token free */
        ledger_release(&watches->ledger, &worker->watch->account);
    *room = ledger_tell(&worker->watch->account);
    return keeps_ledger(queue) ? room : NULL;
}

/* ---- The records */

void watches_note_coming(struct watches *watches, struct worker *worker)
{
    struct watch *watch = worker->watch;
    *watch = (struct watch){.record = PB__WORKER_REPORT__INIT};
    watch->record.id = worker->id;
    watch->record.name = worker->session->name;
    watch->record.observer = worker->observer;
    watch->record.rank = worker->seat.world ? worker->seat.rank + 1 : 0;
    watch->record.call = worker->session->calling.text;
    ledger_add(&watches->ledger, &watch->account, worker->id, worker->session->name, WAY_UNKNOWN);
}

static void add(Pb__WorkerReport *sum, const Pb__WorkerReport *record)
{
    sum->gradient_bytes += record->gradient_bytes;
    sum->value_bytes += record->value_bytes;
    sum->late += record->late;
    sum->rejected += record->rejected;
}

void watches_note_going(struct watches *watches, struct worker *worker)
{
    const struct queue *queue = watches->roster->queue;
    ledger_remove(&watches->ledger, &worker->watch->account);
    add(&watches->gone, &worker->watch->record);
    if (worker->enlisted && queue && queue->rostered == (worker->member.first_step != NO_STEP))
        watches->opened_ns = 0; /* that step never ends */
}

void watch_note_rejected(struct watch *watch)
{
    watch->record.rejected++;
}

Pb__WorkerReport watches_sum(const struct watches *watches)
{
    Pb__WorkerReport sum = watches->gone;
    for (uint32_t i = 0; i < watches->roster->count; i++)
        add(&sum, &watches->roster->workers[i]->watch->record);
    return sum;
}

static void note_awaited(struct member *member, void *context UNUSED)
{
    worker_of(member)->watch->record.awaited = true;
    worker_of(member)->watch->record.awaited_step = member->tickets[0].token.step;
}

static void note_time(struct watch *watch, uint64_t elapsed_ms)
{
    Pb__WorkerReport *record = &watch->record;
    bool still = record->awaited && watch->timed_step == record->awaited_step + 1;
    record->awaited_ms = still ? record->awaited_ms + elapsed_ms : 0;
    watch->timed_step = record->awaited ? record->awaited_step + 1 : 0;
    if (elapsed_ms == 0)
        return;
    double rate = (double)(record->samples - watch->counted_samples) * 1000 / (double)elapsed_ms;
    double weight =
        watch->counted_samples ? (double)elapsed_ms / ((double)elapsed_ms + RATE_WINDOW_MS) : 1;
    record->samples_per_second += weight * (rate - record->samples_per_second);
    watch->counted_samples = record->samples;
}

void watches_update(struct watches *watches, uint64_t elapsed_ms)
{
    const struct roster *roster = watches->roster;
    const struct queue *queue = roster->queue;
    if (roster->count == 0)
        return;
    Pb__WorkerReport *records[MAX_WORKERS];
    uint64_t furthest = queue ? queue_furthest(queue) : 0;
    if (queue)
        ledger_catch_up(&watches->ledger);
    for (uint32_t i = 0; i < roster->count; i++) {
        const struct worker *worker = roster->workers[i];
        struct channel *channel = worker->session->channel;
        Pb__WorkerReport *record = records[i] = &worker->watch->record;
        record->address = channel ? channel->peer : "";
        record->silent_ms = channel ? channel->silent_ms : 0;
        record->expelled = worker->expulsion != NULL;
        record->samples = worker->member.issued_samples;
        if (queue && worker->enlisted && worker->member.first_step != NO_STEP)
            record->lag = furthest - min_u64(furthest, queue_progress(queue, &worker->member));
        record->in_call = worker->session->calling.open;
        record->awaited = false;
        ledger_report(&watches->ledger, &worker->watch->account, 0, record);
    }
    lanes_report(roster->generation->lanes, records, roster->count);
    if (queue)
        queue_visit_awaited(queue, note_awaited, NULL);
    struct callers callers = callers_survey(roster);
    for (uint32_t i = 0; i < roster->count; i++) {
        const struct worker *worker = roster->workers[i];
        uint64_t blame_ms = callers_blame_ms(callers, worker);
        note_time(worker->watch, elapsed_ms);
        if (blame_ms > 0) {
            records[i]->awaited = true;
            records[i]->awaited_step = max_u64(worker->member.next_step, 1) - 1;
            records[i]->awaited_ms = blame_ms;
        }
    }
}
