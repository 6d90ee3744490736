#include "psd/metrics/page.h"

#include <dirent.h>
#include <inttypes.h>
#include <sys/resource.h>
#include <uv.h>

#include "proto/base/text.h"
#include "psd/job/watch.h"

#define NS_PER_S ((uint64_t)1000000000)
#define NS_PER_MS ((uint64_t)1000000)

/* ---- The format */

static void begin(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void put_count(FILE *out, uint64_t count)
{
    fprintf(out, " %" PRIu64 "\n", count);
}

static void put_seconds(FILE *out, uint64_t ns)
{
    fprintf(out, " %" PRIu64 ".%06" PRIu64 "\n", ns / NS_PER_S, ns % NS_PER_S / 1000);
}

static void put_quoted(FILE *out, const char *text)
{
    struct error clean;
    error_format(&clean, "%s", text);
    text_clean(clean.text);
    fputc('"', out);
    for (const char *c = clean.text; *c; c++) {
        if (*c == '"' || *c == '\\')
            fputc('\\', out);
        fputc(*c, out);
    }
    fputc('"', out);
}

static void single(FILE *out, const char *name, const char *type, const char *help, uint64_t value)
{
    begin(out, name, type, help);
    fputs(name, out);
    put_count(out, value);
}

static void single_time(FILE *out, const char *name, const char *type, const char *help,
                        uint64_t ns)
{
    begin(out, name, type, help);
    fputs(name, out);
    put_seconds(out, ns);
}

/* Ids of workers start again with each generation, so this label keeps their series apart. */
static void put_run(FILE *out, const Pb__ShardReport *report)
{
    struct point point = point_from(report->point);
    fprintf(out, "run=\"%016" PRIx64 "-%" PRIu64 "\"", point.job, point.generation);
}

/* The Unix time of a moment on the monotonic clock, in whole milliseconds. */
static uint64_t unix_ns(uint64_t moment_ns)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t age_ns = monotonic_ns() - moment_ns;
    return ((uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec - age_ns) / NS_PER_MS *
           NS_PER_MS;
}

/* ---- The process */

static uint64_t count_descriptors(void)
{
    uint64_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return 0;
    for (const struct dirent *entry = NULL; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count - 1; /* the folder's own */
}

static void write_process(FILE *out, const struct page_facts *facts)
{
    const struct shard_config *config = facts->config;
    begin(out, "psd_build_info", "gauge", "The version of psd.");
    fputs("psd_build_info{version=\"" PSD_VERSION "\"} 1\n", out);
    begin(out, "psd_shard_info", "gauge", "Which of how many shards this is, and its threads.");
    fprintf(out, "psd_shard_info{shard=\"%u\",shards=\"%u\",threads=\"%u\"} 1\n", config->index,
            config->count, config->lane_count);
    single(out, "psd_memory_limit_bytes", "gauge", "The most that a job may need: --max-memory.",
           config->max_bytes);
    single_time(out, "process_start_time_seconds", "gauge", "When psd started, in Unix time.",
                unix_ns(facts->started_ns));
    struct timespec cpu;
    if (clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu) == 0)
        single_time(out, "process_cpu_seconds_total", "counter", "User and system time.",
                    (uint64_t)cpu.tv_sec * NS_PER_S + (uint64_t)cpu.tv_nsec);
    size_t resident_bytes = 0;
    if (uv_resident_set_memory(&resident_bytes) == 0)
        single(out, "process_resident_memory_bytes", "gauge",
               "Resident memory, with what it shares with workers on its host.", resident_bytes);
    uint64_t descriptors = count_descriptors();
    if (descriptors)
        single(out, "process_open_fds", "gauge", "Open file descriptors.", descriptors);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        single(out, "process_max_fds", "gauge", "The limit of open descriptors.", files.rlim_cur);
}

/* ---- The shard, over all its jobs */

static void write_step_durations(FILE *out, const Pb__Totals *counts)
{
    const char *name = "psd_step_duration_seconds";
    begin(out, name, "histogram", "How long steps took. In async mode a step is one batch.");
    uint64_t steps = 0;
    for (size_t i = 0; i < STEP_BUCKETS; i++) {
        steps += counts->steps[i];
        if (i < COUNT_OF(step_bucket_ms))
            fprintf(out, "%s_bucket{le=\"%g\"}", name, step_bucket_ms[i] / 1000.0);
        else
            fprintf(out, "%s_bucket{le=\"+Inf\"}", name);
        put_count(out, steps);
    }
    fprintf(out, "%s_sum", name);
    put_seconds(out, counts->step_ns);
    fprintf(out, "%s_count", name);
    put_count(out, steps);
}

static void write_totals(FILE *out, const struct page_facts *facts)
{
    const Pb__Totals *counts = facts->report->totals;
    single(out, "psd_runs_total", "counter", "Jobs that were started, resumed or recovered.",
           counts->generations);
    single(out, "psd_joins_total", "counter", "Workers that joined.", counts->joins);
    single(out, "psd_evictions_total", "counter", "Workers that died, hung or were cut off.",
           counts->evictions);
    single(out, "psd_gradient_bytes_total", "counter", "Gradients that came in.",
           counts->gradient_bytes);
    single(out, "psd_value_bytes_total", "counter", "Values that went out.", counts->value_bytes);
    const char *name = "psd_dropped_gradients_total";
    begin(out, name, "counter", "Steps of a worker in which a gradient of it was dropped.");
    fprintf(out, "%s{reason=\"late\"} %" PRIu64 "\n", name, counts->late);
    fprintf(out, "%s{reason=\"not_finite\"} %" PRIu64 "\n", name, counts->rejected);
    single(out, "psd_checkpoints_written_total", "counter", "Checkpoints that this shard wrote.",
           counts->checkpoints);
    single(out, "psd_checkpoint_failures_total", "counter", "Checkpoints that it could not write.",
           counts->failed_checkpoints);
    if (facts->config->index == 0)
        write_step_durations(out, counts);
}

/* ---- The job */

static void write_state(FILE *out, const Pb__ShardReport *report)
{
    static const char *const states[] = {"idle", "loading", "running", "ended"};
    begin(out, "psd_job_state", "gauge", "1 for the state that the shard is in, else 0.");
    for (size_t i = 0; i < COUNT_OF(states); i++)
        fprintf(out, "psd_job_state{state=\"%s\"} %d\n", states[i], i == (size_t)report->phase);
    uint64_t observers = 0;
    for (size_t i = 0; i < report->n_workers; i++)
        observers += report->workers[i]->observer;
    single(out, "psd_workers", "gauge", "Workers in the job.", report->n_workers - observers);
    single(out, "psd_observers", "gauge", "Clients that only follow the values.", observers);
}

static void write_job(FILE *out, const struct page_facts *facts)
{
    const Pb__ShardReport *report = facts->report;
    struct point point = point_from(report->point), checkpoint = point_from(report->checkpoint);
    begin(out, "psd_job_info", "gauge", "The job's id and generation, and its mode.");
    fputs("psd_job_info{", out);
    put_run(out, report);
    fprintf(out, ",mode=\"%s\"} 1\n", report->async ? "async" : "sync");
    single(out, "psd_job_step", "gauge", "The job's step. A rollback lowers it.", point.step);
    single(out, "psd_job_samples", "gauge", "Samples that the job has given out.", point.position);
    if (report->steps)
        single(out, "psd_job_target_steps", "gauge", "The step at which it ends.", report->steps);
    if (report->total_samples)
        single(out, "psd_job_target_samples", "gauge", "The samples after which it ends.",
               report->total_samples);
    single(out, "psd_job_parameters", "gauge", "Parameters on all shards.", report->parameters);
    single(out, "psd_job_size_bytes", "gauge", "The values on this shard.", report->value_bytes);
    if (facts->config->index == 0)
        single(out, "psd_workers_missing", "gauge", "Workers that the first step is held for.",
               report->quorum_missing);
    if (facts->config->disk && checkpoint.job == point.job)
        single(out, "psd_checkpoint_step", "gauge", "The step of the newest whole checkpoint.",
               checkpoint.step);
    if (facts->config->disk)
        single_time(out, "psd_checkpoint_timestamp_seconds", "gauge",
                    "When that became whole, or else when this run began, in Unix time.",
                    unix_ns(report->checkpoint_ns));
}

/* ---- Workers */

enum knower {
    EVERY_SHARD,
    LEAD_SHARD,
    LEAD_IF_ASYNC,
};

/* A field of WorkerReport, as a series. A row without `help` goes on with the family above it. */
struct column {
    const char *name, *type, *help;
    enum knower knower;
    const char *suffix, *label;
    size_t offset;
    uint64_t unit_ns; /* 0 unless it is a time */
};

#define FIELD(name) .offset = offsetof(Pb__WorkerReport, name)

static const struct column columns[] = {
    {"psd_worker_waited_for_seconds_total", "counter", "Time for which it held up other workers.",
     LEAD_IF_ASYNC, FIELD(waited_ns), .unit_ns = 1},
    {"psd_worker_step_duration_seconds", "summary", "Its own part of steps, without its waits.",
     LEAD_IF_ASYNC, "_sum", FIELD(step_ns), .unit_ns = 1},
    {.suffix = "_count", FIELD(timed_steps)},
    {"psd_worker_steps_total", "counter", "Steps that it delivered in time.", LEAD_IF_ASYNC,
     FIELD(steps)},
    {"psd_worker_samples_total", "counter", "Samples that it was given.", LEAD_SHARD,
     FIELD(samples)},
    {"psd_worker_gradient_bytes_total", "counter", "Gradients that came from it.", EVERY_SHARD,
     FIELD(gradient_bytes)},
    {"psd_worker_value_bytes_total", "counter", "Values that went to it.", EVERY_SHARD,
     FIELD(value_bytes)},
    {"psd_worker_staleness_updates", "summary", "Updates between a value and its gradient.",
     EVERY_SHARD, "_sum", FIELD(stale_updates)},
    {.suffix = "_count", FIELD(probes)},
    {"psd_worker_lag_steps", "gauge", "Steps that it is behind the fastest.", LEAD_SHARD,
     FIELD(lag)},
    {"psd_worker_dropped_gradients_total", "counter", "Steps in which a gradient was dropped.",
     EVERY_SHARD, .label = ",reason=\"late\"", FIELD(late)},
    {.label = ",reason=\"not_finite\"", FIELD(rejected)},
    {"psd_worker_silent_seconds", "gauge", "Time since its last heartbeat.", EVERY_SHARD,
     FIELD(silent_ms), .unit_ns = NS_PER_MS},
};

static void put_worker(FILE *out, const Pb__ShardReport *report, const Pb__WorkerReport *worker)
{
    fprintf(out, "{worker=\"%u\",name=", worker->id);
    put_quoted(out, worker->name);
    fputc(',', out);
    put_run(out, report);
}

static void write_column(FILE *out, const Pb__ShardReport *report, const char *name,
                         const struct column *column)
{
    for (size_t i = report->n_workers; i-- > 0;) {
        const Pb__WorkerReport *worker = report->workers[i];
        if (worker->observer)
            continue;
        uint64_t value = *(const uint64_t *)((const char *)worker + column->offset);
        fprintf(out, "%s%s", name, column->suffix ? column->suffix : "");
        put_worker(out, report, worker);
        fprintf(out, "%s}", column->label ? column->label : "");
        if (column->unit_ns)
            put_seconds(out, value * column->unit_ns);
        else
            put_count(out, value);
    }
}

static void write_workers(FILE *out, const struct page_facts *facts)
{
    const Pb__ShardReport *report = facts->report;
    const struct column *family = columns;
    for (const struct column *column = columns; column < columns + COUNT_OF(columns); column++) {
        family = column->help ? column : family;
        if (facts->config->index > 0 &&
            (family->knower == LEAD_SHARD || (family->knower == LEAD_IF_ASYNC && report->async)))
            continue;
        if (column == family)
            begin(out, family->name, family->type, family->help);
        write_column(out, report, family->name, column);
    }
    begin(out, "psd_worker_info", "gauge", "Where it connects from, and how its tensors travel.");
    for (size_t i = report->n_workers; i-- > 0;) {
        const Pb__WorkerReport *worker = report->workers[i];
        if (worker->observer)
            continue;
        fputs("psd_worker_info", out);
        put_worker(out, report, worker);
        fputs(",address=", out);
        put_quoted(out, worker->address);
        fprintf(out, ",transport=\"%s\"} 1\n", worker->mapped ? "shared_memory" : "socket");
    }
}

void page_write(FILE *out, const struct page_facts *facts)
{
    const Pb__ShardReport *report = facts->report;
    write_process(out, facts);
    write_totals(out, facts);
    write_state(out, report);
    if (report->phase == PB__PHASE__READY || report->phase == PB__PHASE__ENDED)
        write_job(out, facts);
    if (report->n_workers > 0)
        write_workers(out, facts);
}
