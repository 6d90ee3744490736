#include "psd/metrics/page.h"

#include <dirent.h>
#include <inttypes.h>
#include <string.h>
#include <sys/resource.h>
#include <uv.h>

#include "proto/charter.h"
#include "proto/job_name.h"
#include "psd/job/watch.h"

#define NS_PER_S ((uint64_t)1000000000)
#define NS_PER_MS ((uint64_t)1000000)
#define MAX_FAMILIES 96

/* The format wants the series of a family together, so each has a text of its own until the end. */
struct page {
    const struct shard_config *config;
    struct family {
        const char *name;
        struct evbuffer *text;
    } families[MAX_FAMILIES], *family; /* that is being written */
    bool failed;

    const Pb__ShardReport *job; /* that is being written, */
    struct error job_label;     /* and its label, if it has one */
    bool leads;                 /* this is its part 0 */
    struct error run_label;     /* ids of workers start again with each generation */
};

/* ---- The format */

PRINTF_LIKE(2, 3) static void put(struct page *page, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    page->failed = page->failed || evbuffer_add_vprintf(page->family->text, format, arguments) < 0;
    va_end(arguments);
}

static void begin(struct page *page, const char *name, const char *type, const char *help)
{
    struct family *family = page->families;
    while (family->name && strcmp(family->name, name) != 0)
        family++;
    page->family = family;
    if (family->name)
        return;
    *family = (struct family){name, evbuffer_new()};
    page->failed |= !family->text;
    put(page, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

/* One series of the family. Its value is a count, or a time if `unit_ns` is not 0. */
static void series(struct page *page, const char *suffix, const char *labels, uint64_t value,
                   uint64_t unit_ns)
{
    const char *job = page->job_label.text;
    put(page, "%s%s", page->family->name, suffix);
    if (*labels || *job)
        put(page, "{%s%s%s}", labels, *labels && *job ? "," : "", job);
    uint64_t ns = value * unit_ns;
    if (unit_ns)
        put(page, " %" PRIu64 ".%06" PRIu64 "\n", ns / NS_PER_S, ns % NS_PER_S / 1000);
    else
        put(page, " %" PRIu64 "\n", value);
}

/* Appends to a list. The value may be any bytes. */
static void add_label(struct error *labels, const char *name, const char *value)
{
    char clean[MAX_NAME_BYTES + 16], escaped[2 * sizeof clean], *to = escaped;
    snprintf(clean, sizeof clean, "%.*s", (int)sizeof clean - 1, value);
    text_clean(clean);
    for (const char *c = clean; *c; *to++ = *c++) {
        if (*c == '"' || *c == '\\')
            *to++ = '\\';
    }
    *to = '\0';
    error_format(labels, "%s%s%s=\"%s\"", labels->text, *labels->text ? "," : "", name, escaped);
}

static void single(struct page *page, const char *name, const char *type, const char *help,
                   uint64_t value)
{
    begin(page, name, type, help);
    series(page, "", "", value, 0);
}

static void single_time(struct page *page, const char *name, const char *type, const char *help,
                        uint64_t ns)
{
    begin(page, name, type, help);
    series(page, "", "", ns, 1);
}

static void info(struct page *page, const char *name, const char *help, const char *labels)
{
    begin(page, name, "gauge", help);
    series(page, "", labels, 1, 0);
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

static void write_process(struct page *page, uint64_t started_ns)
{
    const struct shard_config *config = page->config;
    struct error labels;
    info(page, "psd_build_info", "The version of psd.", "version=\"" PSD_VERSION "\"");
    error_format(&labels, "shard=\"%u\",shards=\"%u\",threads=\"%u\"", config->index, config->count,
                 config->lane_count);
    info(page, "psd_shard_info", "Which of how many shards this is, and its threads.", labels.text);
    single(page, "psd_memory_limit_bytes", "gauge",
           "The most that all jobs may need: --max-memory.", config->max_bytes);
    single_time(page, "process_start_time_seconds", "gauge", "When psd started, in Unix time.",
                unix_ns(started_ns));
    struct timespec cpu;
    if (clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu) == 0)
        single_time(page, "process_cpu_seconds_total", "counter", "User and system time.",
                    (uint64_t)cpu.tv_sec * NS_PER_S + (uint64_t)cpu.tv_nsec);
    size_t resident_bytes = 0;
    if (uv_resident_set_memory(&resident_bytes) == 0)
        single(page, "process_resident_memory_bytes", "gauge",
               "Resident memory, with what it shares with workers on its host.", resident_bytes);
    uint64_t descriptors = count_descriptors();
    if (descriptors)
        single(page, "process_open_fds", "gauge", "Open file descriptors.", descriptors);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        single(page, "process_max_fds", "gauge", "The limit of open descriptors.", files.rlim_cur);
}

/* ---- All jobs that have had one name */

static void write_step_durations(struct page *page, const Pb__Totals *totals)
{
    begin(page, "psd_step_duration_seconds", "histogram",
          "How long steps took. In async mode a step is one batch.");
    uint64_t steps = 0;
    for (size_t i = 0; i < totals->n_steps; i++) {
        struct error bound = {"le=\"+Inf\""};
        if (i < COUNT_OF(step_bucket_ms))
            error_format(&bound, "le=\"%g\"", step_bucket_ms[i] / 1000.0);
        steps += totals->steps[i];
        series(page, "_bucket", bound.text, steps, 0);
    }
    series(page, "_sum", "", totals->step_ns, 1);
    series(page, "_count", "", steps, 0);
}

static void write_totals(struct page *page, const Pb__Totals *totals)
{
    single(page, "psd_runs_total", "counter", "Jobs that were started, resumed or recovered.",
           totals->generations);
    single(page, "psd_joins_total", "counter", "Workers that joined.", totals->joins);
    single(page, "psd_evictions_total", "counter", "Workers that died, hung or were cut off.",
           totals->evictions);
    single(page, "psd_gradient_bytes_total", "counter", "Gradients that came in.",
           totals->gradient_bytes);
    single(page, "psd_value_bytes_total", "counter", "Values that went out.", totals->value_bytes);
    begin(page, "psd_dropped_gradients_total", "counter",
          "Steps of a worker in which a gradient of it was dropped.");
    series(page, "", "reason=\"late\"", totals->late, 0);
    series(page, "", "reason=\"not_finite\"", totals->rejected, 0);
    single(page, "psd_checkpoints_written_total", "counter", "Checkpoints that this shard wrote.",
           totals->checkpoints);
    single(page, "psd_checkpoint_failures_total", "counter", "Checkpoints that it could not write.",
           totals->failed_checkpoints);
    if (page->leads)
        write_step_durations(page, totals);
}

static void write_state(struct page *page, const Pb__ShardReport *report)
{
    static const char *const states[] = {"state=\"idle\"", "state=\"loading\"", "state=\"running\"",
                                         "state=\"ended\""};
    begin(page, "psd_job_state", "gauge", "1 for the state that the job is in, else 0.");
    for (size_t i = 0; i < COUNT_OF(states); i++)
        series(page, "", states[i], i == (size_t)report->phase, 0);
    single(page, "psd_workers", "gauge", "Workers in the job.", report->worker_count);
    single(page, "psd_observers", "gauge", "Clients that only follow the values.",
           report->n_workers - report->worker_count);
}

/* ---- A job that the shard holds */

static void write_job(struct page *page, const Pb__ShardReport *report)
{
    struct point point = point_from(report->point), checkpoint = point_from(report->checkpoint);
    struct error labels = page->run_label;
    add_label(&labels, "mode", report->async ? "async" : "sync");
    info(page, "psd_job_info", "The job's id and generation, and its mode.", labels.text);
    single(page, "psd_job_memory_bytes", "gauge", "Its part of --max-memory.",
           report->memory_bytes);
    single(page, "psd_job_step", "gauge", "The job's step. A rollback lowers it.", point.step);
    single(page, "psd_job_samples", "gauge", "Samples that the job has given out.", point.position);
    if (report->steps)
        single(page, "psd_job_target_steps", "gauge", "The step at which it ends.", report->steps);
    if (report->total_samples)
        single(page, "psd_job_target_samples", "gauge", "The samples after which it ends.",
               report->total_samples);
    single(page, "psd_job_parameters", "gauge", "Parameters on all shards.", report->parameters);
    single(page, "psd_job_size_bytes", "gauge", "The values on this shard.", report->value_bytes);
    if (page->leads)
        single(page, "psd_workers_missing", "gauge", "Workers that the first step is held for.",
               report->quorum_missing);
    if (page->config->disk && checkpoint.job == point.job)
        single(page, "psd_checkpoint_step", "gauge", "The step of the newest whole checkpoint.",
               checkpoint.step);
    if (page->config->disk)
        single_time(page, "psd_checkpoint_timestamp_seconds", "gauge",
                    "When that became whole, or else when this run began, in Unix time.",
                    unix_ns(report->checkpoint_ns));
}

/* ---- Workers */

enum knower {
    EVERY_SHARD,
    LEAD_SHARD,
    LEAD_IF_ASYNC,
};

/* A field of a WorkerReport or a TableReport, as a series. A row without `help` goes on with the
 * family above it. */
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

static bool knows(const struct page *page, enum knower knower)
{
    return page->leads || knower == EVERY_SHARD || (knower == LEAD_IF_ASYNC && !page->job->async);
}

static void write_worker(struct page *page, const Pb__WorkerReport *worker)
{
    struct error own, labels;
    error_format(&own, "worker=\"%u\"", worker->id);
    add_label(&own, "name", worker->name);
    error_format(&own, "%s,%s", own.text, page->run_label.text);
    const struct column *family = columns;
    for (const struct column *column = columns; column < columns + COUNT_OF(columns); column++) {
        family = column->help ? column : family;
        if (!knows(page, family->knower))
            continue;
        begin(page, family->name, family->type, family->help);
        error_format(&labels, "%s%s", own.text, column->label ? column->label : "");
        series(page, column->suffix ? column->suffix : "", labels.text,
               *(const uint64_t *)((const char *)worker + column->offset), column->unit_ns);
    }
    add_label(&own, "address", worker->address);
    add_label(&own, "transport", worker->mapped ? "shared_memory" : "socket");
    info(page, "psd_worker_info", "Where it connects from, and how its tensors travel.", own.text);
}

/* ---- Tables */

#define TABLE_FIELD(name) .offset = offsetof(Pb__TableReport, name)

static const struct column table_columns[] = {
    {"psd_table_rows", "gauge", "Its rows on this shard.", TABLE_FIELD(rows)},
    {"psd_table_cold_rows", "gauge", "Those of them in --table-dir.", TABLE_FIELD(cold_rows)},
    {"psd_table_candidates", "gauge", "Keys that are not admitted yet.", TABLE_FIELD(candidates)},
    {"psd_table_memory_bytes", "gauge", "Its part of --max-memory.", TABLE_FIELD(memory_bytes)},
    {"psd_table_lookups_total", "counter", "Rows that were looked up.", TABLE_FIELD(looked_up)},
    {"psd_table_updates_total", "counter", "Rows that were updated.", TABLE_FIELD(updated)},
    {"psd_table_created_rows_total", "counter", "Rows that were made.", TABLE_FIELD(created)},
    {"psd_table_evicted_rows_total", "counter", "Rows that went for their age or for max_rows.",
     TABLE_FIELD(evicted)},
    {"psd_table_refused_rows_total", "counter", "New rows for which there was no room.",
     TABLE_FIELD(refused)},
    {"psd_table_overflows_total", "counter", "Updates that were not finite, and were dropped.",
     TABLE_FIELD(overflowed)},
};

static void write_table(struct page *page, const Pb__TableReport *table, size_t number)
{
    /* Two names that are not text may look alike once they are. */
    struct error name, label = {""};
    error_format(&name, "%s", table->name);
    text_clean(name.text);
    if (strcmp(name.text, table->name) != 0)
        error_append(&name, "#%zu", number);
    add_label(&label, "table", name.text);
    for (size_t i = 0; i < COUNT_OF(table_columns); i++) {
        const struct column *column = &table_columns[i];
        begin(page, column->name, column->type, column->help);
        series(page, "", label.text, *(const uint64_t *)((const char *)table + column->offset), 0);
    }
}

/* ---- The set */

static void label_job(struct page *page, const char *name)
{
    page->job_label.text[0] = '\0';
    if (!job_name_is_default(name))
        add_label(&page->job_label, "psd_job", name);
}

static bool is_lost(const Pb__SetReport *set, uint64_t member)
{
    for (size_t i = 0; i < set->n_contacts; i++) {
        if (set->contacts[i]->member == member)
            return set->contacts[i]->lost;
    }
    return false;
}

static void write_members(struct page *page, const Pb__SetReport *set)
{
    const Pb__Charter *charter = set->charter;
    uint64_t lost = 0, draining = 0;
    for (size_t i = 0; i < charter->n_members; i++) {
        bool silent = is_lost(set, charter->members[i]->id);
        lost += silent;
        draining += !silent && charter->members[i]->draining;
    }
    begin(page, "psd_set_members", "gauge", "The shards of the set, as this one sees them.");
    series(page, "", "state=\"up\"", charter->n_members - lost - draining, 0);
    series(page, "", "state=\"draining\"", draining, 0);
    series(page, "", "state=\"lost\"", lost, 0);
    series(page, "", "state=\"absent\"", charter->n_absent, 0);
}

static void write_placement(struct page *page, const Pb__SetReport *set,
                            const Pb__Placement *placement)
{
    uint64_t vacant = 0, single_parts = 0, exposed_ms = 0;
    for (size_t i = 0; i < placement->n_parts; i++)
        vacant += !placement->parts[i]->owner;
    for (size_t i = 0; i < set->n_exposures; i++) {
        if (strcmp(set->exposures[i]->job, placement->job) != 0)
            continue;
        exposed_ms = set->exposures[i]->since_ms;
        single_parts = placement_count_exposed(set->charter, placement) - vacant;
    }
    label_job(page, placement->job);
    single(page, "psd_set_parts", "gauge", "The parts of the job.", placement->n_parts);
    single(page, "psd_set_single_parts", "gauge", "Those that have one copy, and should have two.",
           single_parts);
    single(page, "psd_set_vacant_parts", "gauge", "Those that no member has.", vacant);
    single_time(page, "psd_set_exposed_seconds", "gauge",
                "For how long some part has lacked a copy.", exposed_ms * NS_PER_MS);
    single(page, "psd_set_building", "gauge", "1 while its next placement is being built.",
           placement->next_id != 0);
    single(page, "psd_set_build_failures", "gauge", "Builds that failed since the members changed.",
           placement->failures);
}

static void write_set(struct page *page, const Pb__SetReport *set)
{
    write_members(page, set);
    single(page, "psd_set_copies", "gauge", "The copies that the set keeps of each part.",
           set->charter->copies);
    single(page, "psd_set_blocked", "gauge", "1 while the set waits for a member or the operator.",
           *set->trouble != '\0');
    single(page, "psd_set_copy_memory_bytes", "gauge",
           "The part of --max-memory that copies hold here.", set->copy_bytes);
    single(page, "psd_set_take_overs_total", "counter", "Parts that this shard has taken over.",
           set->take_overs);
    single(page, "psd_set_moves_total", "counter", "Moves of jobs to another placement.",
           set->moves);
    for (size_t i = 0; i < set->charter->n_jobs; i++)
        write_placement(page, set, set->charter->jobs[i]);
}

/* ---- The page */

static void write_report(struct page *page, const Pb__ShardReport *report)
{
    struct point point = point_from(report->point);
    page->job = report;
    label_job(page, report->name);
    if (report->taken_over)
        error_append(&page->job_label, "%staken_over=\"%u\"", *page->job_label.text ? "," : "",
                     report->part);
    error_format(&page->run_label, "run=\"%016" PRIx64 "-%" PRIu64 "\"", point.job,
                 point.generation);
    write_totals(page, report->totals);
    write_state(page, report);
    if (report->phase == PB__PHASE__READY || report->phase == PB__PHASE__ENDED)
        write_job(page, report);
    for (size_t i = 0; i < report->n_tables; i++)
        write_table(page, report->tables[i], i);
    for (size_t i = 0; i < report->n_workers; i++) {
        if (!report->workers[i]->observer)
            write_worker(page, report->workers[i]);
    }
}

bool page_write(struct evbuffer *out, const struct shard_config *config,
                const Pb__JobReports *reports, uint64_t started_ns)
{
    struct page page = {.config = config};
    write_process(&page, started_ns);
    if (reports->set && reports->set->charter)
        write_set(&page, reports->set);
    for (size_t i = 0; i < reports->n_jobs; i++) {
        const Pb__ShardReport *job = reports->jobs[i];
        bool only_files = job->phase == PB__PHASE__EMPTY && job->totals->generations == 0;
        page.leads = reports->set ? job->parts > 0 && job->part == 0 : config->index == 0;
        if (!only_files || job_name_is_default(job->name))
            write_report(&page, job);
    }
    for (struct family *family = page.families; family->name; family++) {
        if (family->text) {
            evbuffer_add_buffer(out, family->text);
            evbuffer_free(family->text);
        }
    }
    return !page.failed;
}
