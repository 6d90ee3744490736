#include "psd/psctl/trend.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* "Lately" is at least this long, and with long steps as long as this many of them. */
#define WINDOW_NS 9.5e9
#define WINDOW_STEPS 5
#define MIN_RATE_NS 0.5e9
#define MIN_VERDICT_NS 2.5e9

/* Somebody is last in every step, so a straggler is one that stands out from the usual worker: by
 * this share of all time, and by this factor. */
#define STRAGGLER_MARGIN 0.1
#define STRAGGLER_FACTOR 2

/* ---- Marks */

static void forget(struct trend *trend, uint32_t index)
{
    free(trend->marks[index].workers);
    memmove(&trend->marks[index], &trend->marks[index + 1],
            (--trend->count - index) * sizeof *trend->marks);
}

void trend_free(struct trend *trend)
{
    while (trend->count > 0)
        forget(trend, trend->count - 1);
}

static int by_id(const void *a, const void *b)
{
    uint32_t x = ((const Pb__WorkerReport *)a)->id, y = ((const Pb__WorkerReport *)b)->id;
    return (x > y) - (x < y);
}

static const Pb__WorkerReport *find(const struct mark *mark, const Pb__WorkerReport *worker)
{
    return bsearch(worker, mark->workers, mark->worker_count, sizeof *worker, by_id);
}

static bool has_news(const struct mark *last, const Pb__ShardReport *report)
{
    if (last->point.step != point_from(report->point).step)
        return true;
    for (size_t i = 0; i < report->n_workers; i++) {
        if (!find(last, report->workers[i]))
            return true;
    }
    return false;
}

/* A report in which nothing has moved is not kept, so that the marks span several long steps. */
static void remember(struct trend *trend, const struct terminal *terminal)
{
    const Pb__ShardReport *report = terminal->report;
    if (trend->count > 0 && !has_news(&trend->marks[trend->count - 1], report))
        return;
    Pb__WorkerReport *workers = calloc(report->n_workers + 1, sizeof *workers);
    if (!workers)
        return;
    for (size_t i = 0; i < report->n_workers; i++)
        workers[i] = *report->workers[i];
    qsort(workers, report->n_workers, sizeof *workers, by_id);
    if (trend->count == TREND_MARKS)
        forget(trend, 0);
    trend->marks[trend->count++] =
        (struct mark){terminal->remote.instance, report->clock_ns, point_from(report->point),
                      workers, report->n_workers};
}

/* Counters start again with a generation, and a job that has not begun has no rate. */
static bool is_comparable(const struct mark *mark, const struct terminal *terminal)
{
    struct point point = point_from(terminal->report->point);
    return mark->instance == terminal->remote.instance && mark->point.job == point.job &&
           mark->point.generation == point.generation;
}

static uint32_t window_start(const struct trend *trend, const Pb__ShardReport *report)
{
    uint64_t steps = WINDOW_STEPS * (report->async ? max_u64(report->n_workers, 1) : 1);
    uint32_t start = trend->count - 1;
    while (start > 0 && ((double)(report->clock_ns - trend->marks[start].clock_ns) < WINDOW_NS ||
                         trend->marks[start].point.step + steps > point_from(report->point).step))
        start--;
    return start;
}

/* ---- Rates */

static double growth(uint64_t before, uint64_t now)
{
    return (double)(now - min_u64(before, now));
}

static void add_real(json_t *object, const char *key, double value)
{
    json_object_set_new(object, key, json_real(real_at(object, key) + value));
}

/* Shards see the same steps side by side, so the worst counts. Only bytes add up. */
static void rate_worker(json_t *worker, const struct terminal *terminal, const struct mark *mark,
                        const Pb__WorkerReport *now)
{
    const Pb__ShardReport *report = terminal->report;
    const Pb__WorkerReport *then = find(mark, now);
    double ns = growth(mark->clock_ns, report->clock_ns), seconds = ns / 1e9;
    double timed = growth(then->timed_steps, now->timed_steps);
    double probes = growth(then->probes, now->probes);
    double steps = growth(mark->point.step, point_from(report->point).step);
    if (ns < MIN_RATE_NS)
        return;
    raise_real(worker, "window_seconds", seconds);
    raise_real(worker, "waited_for_share", fmin(growth(then->waited_ns, now->waited_ns) / ns, 1));
    add_real(
        worker, "bytes_per_second",
        growth(then->gradient_bytes + then->value_bytes, now->gradient_bytes + now->value_bytes) /
            seconds);
    if (terminal->remote.index == 0)
        json_object_set_new(worker, "samples_per_second",
                            json_real(growth(then->samples, now->samples) / seconds));
    if (timed > 0)
        raise_real(worker, "step_seconds", growth(then->step_ns, now->step_ns) / 1e9 / timed);
    if (probes > 0)
        raise_real(worker, "staleness_updates",
                   growth(then->stale_updates, now->stale_updates) / probes);
    /* A shard that holds no chunk counts no steps. One step may be under way at either end. */
    if (report->aggregate && report->value_bytes > 0 && steps > 1)
        raise_real(worker, "missed_share",
                   fmax(0, 1 - growth(then->steps, now->steps) / (steps - 1)));
}

static void rate_job(json_t *status, const struct mark *mark, const Pb__ShardReport *report)
{
    struct point point = point_from(report->point);
    double seconds = growth(mark->clock_ns, report->clock_ns) / 1e9;
    if (seconds < MIN_RATE_NS / 1e9)
        return;
    raise_real(status, "steps_per_second", growth(mark->point.step, point.step) / seconds);
    raise_real(status, "samples_per_second",
               growth(mark->point.position, point.position) / seconds);
}

void trend_begin(json_t *status)
{
    static const char *const rates[] = {"window_seconds", "waited_for_share",  "bytes_per_second",
                                        "step_seconds",   "staleness_updates", "missed_share"};
    json_object_set_new(status, "steps_per_second", json_null());
    json_object_set_new(status, "samples_per_second", json_null());
    const json_t *workers = json_object_get(status, "workers");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        for (size_t j = 0; j < COUNT_OF(rates); j++)
            json_object_set_new(json_array_get(workers, i), rates[j], json_null());
    }
}

void trend_add(struct trend *trend, const struct terminal *terminal, json_t *status)
{
    const Pb__ShardReport *report = terminal->report;
    if (!report)
        return;
    bool runs = report->phase == PB__PHASE__READY && report->n_workers && !report->quorum_missing;
    if (!runs || (trend->count > 0 && !is_comparable(&trend->marks[0], terminal)))
        trend_free(trend);
    if (!runs)
        return;
    uint32_t start = trend->count ? window_start(trend, report) : 0;
    if (trend->count > 0 && terminal->remote.index == 0)
        rate_job(status, &trend->marks[start], report);
    for (size_t i = 0; i < report->n_workers; i++) {
        const Pb__WorkerReport *now = report->workers[i];
        uint32_t at = start;
        while (at < trend->count && !find(&trend->marks[at], now))
            at++;
        if (at < trend->count)
            rate_worker(status_worker(status, now->id), terminal, &trend->marks[at], now);
    }
    remember(trend, terminal);
}

/* ---- The verdict */

static bool is_left_behind(const json_t *worker)
{
    return real_at(worker, "missed_share") > 0.5 && !true_at(worker, "observer");
}

static bool takes_part(const json_t *worker)
{
    return real_at(worker, "window_seconds") >= MIN_VERDICT_NS / 1e9 &&
           !true_at(worker, "observer") && !is_left_behind(worker);
}

static int by_size(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* The median of all but the highest, and of two in the middle the lower. */
static double usual_share(const json_t *workers)
{
    double shares[MAX_WORKERS];
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(workers) && count < MAX_WORKERS; i++) {
        if (takes_part(json_array_get(workers, i)))
            shares[count++] = real_at(json_array_get(workers, i), "waited_for_share");
    }
    qsort(shares, count, sizeof *shares, by_size);
    return count < 2 ? 0 : shares[(count - 2) / 2];
}

void trend_judge(json_t *status)
{
    const json_t *workers = json_object_get(status, "workers");
    json_t *stragglers = json_array();
    double usual = usual_share(workers);
    for (size_t i = 0; i < json_array_size(workers); i++) {
        json_t *worker = json_array_get(workers, i);
        double share = real_at(worker, "waited_for_share");
        bool straggles = takes_part(worker) && share >= usual + STRAGGLER_MARGIN &&
                         share >= usual * STRAGGLER_FACTOR;
        json_object_set_new(worker, "straggler", json_boolean(straggles));
        json_object_set_new(worker, "left_behind", json_boolean(is_left_behind(worker)));
        if (straggles)
            json_array_append(stragglers, json_object_get(worker, "id"));
    }
    bool judged = false;
    for (size_t i = 0; i < json_array_size(workers); i++)
        judged |= takes_part(json_array_get(workers, i));
    json_object_set(status, "stragglers", judged ? stragglers : json_null());
    json_decref(stragglers);
}
