#include "psd/psctl/status.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "psd/psctl/jobs.h"
#include "psd/psctl/members.h"

static void raise_integer(json_t *object, const char *key, uint64_t value)
{
    json_object_set_new(
        object, key, json_integer((json_int_t)max_u64((uint64_t)integer_at(object, key), value)));
}

/* ---- Merging */

/* Workers are kept in the order of their ids. */
static size_t place_of(const json_t *workers, uint32_t id)
{
    size_t low = 0, high = json_array_size(workers);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (integer_at(json_array_get(workers, middle), "id") < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

json_t *status_worker(const json_t *status, uint32_t id)
{
    const json_t *workers = json_object_get(status, "workers");
    json_t *worker = json_array_get(workers, place_of(workers, id));
    return integer_at(worker, "id") == id ? worker : NULL;
}

static json_t *find_worker(json_t *workers, const Pb__WorkerReport *report)
{
    size_t at = place_of(workers, report->id);
    json_t *worker = json_array_get(workers, at);
    if (worker && integer_at(worker, "id") == report->id)
        return worker;
    worker = json_pack("{s:I, s:o, s:o, s:b, s:b}", "id", (json_int_t)report->id, "host",
                       text_of(report->name), "address", text_of(report->address), "observer",
                       report->observer, "awaited", false);
    json_array_insert_new(workers, at, worker);
    return worker;
}

/* Each shard sees its own chunks, so the worst that any has seen is the truth. */
static void merge_workers(json_t *status, const Pb__ShardReport *shard)
{
    for (size_t i = 0; i < shard->n_workers; i++) {
        const Pb__WorkerReport *report = shard->workers[i];
        json_t *worker = find_worker(json_object_get(status, "workers"), report);
        if (report->awaited)
            json_object_set_new(worker, "awaited", json_true());
        if (report->rank)
            json_object_set_new(worker, "rank", json_integer(report->rank - 1));
        if (*report->call) {
            json_object_set_new(worker, "call", text_of(report->call));
            json_object_set_new(worker, "in_call", json_boolean(report->in_call));
        }
        raise_real(worker, "awaited_seconds", (double)report->awaited_ms / 1000);
        raise_real(worker, "waited_for_seconds", (double)report->waited_ns / 1e9);
        raise_real(worker, "silent_seconds", (double)report->silent_ms / 1000);
        raise_real(worker, "samples_per_second", report->samples_per_second);
        raise_integer(worker, "lag_steps", report->lag);
        raise_integer(worker, "late_steps", report->late);
        raise_integer(worker, "non_finite_steps", report->rejected);
        raise_integer(worker, "shared_memory_shards",
                      (uint64_t)integer_at(worker, "shared_memory_shards") + report->mapped);
    }
    raise_integer(status, "late_steps", shard->late);
    raise_integer(status, "non_finite_steps", shard->rejected);
    raise_integer(status, "evictions", shard->evictions);
    raise_integer(status, "workers_missing", shard->quorum_missing);
}

static void add_integer(json_t *object, const char *key, uint64_t value)
{
    uint64_t sum = (uint64_t)integer_at(object, key) + value;
    json_object_set_new(object, key, json_integer((json_int_t)sum));
}

/* Each shard has its own rows. */
static void merge_tables(json_t *tables, const Pb__ShardReport *shard)
{
    for (size_t i = 0; i < shard->n_tables; i++) {
        const Pb__TableReport *report = shard->tables[i];
        if (i == json_array_size(tables))
            json_array_append_new(tables, json_pack("{s:o, s:I}", "name", text_of(report->name),
                                                    "width", (json_int_t)report->width));
        json_t *table = json_array_get(tables, i);
        add_integer(table, "rows", report->rows);
        add_integer(table, "cold_rows", report->cold_rows);
        add_integer(table, "candidates", report->candidates);
        add_integer(table, "memory_bytes", report->memory_bytes);
        add_integer(table, "lookups", report->looked_up);
        add_integer(table, "updates", report->updated);
        add_integer(table, "created", report->created);
        add_integer(table, "evicted", report->evicted);
        add_integer(table, "refused", report->refused);
        add_integer(table, "overflowed", report->overflowed);
    }
}

static const char *phase_name(const Pb__ShardReport *report)
{
    static const char *const names[] = {"idle", "loading", "running", "ended"};
    if (!report)
        return "unreachable";
    return (size_t)report->phase < COUNT_OF(names) ? names[report->phase] : "unknown";
}

static json_t *describe_shard(const struct sighting *sighting)
{
    const Pb__ShardReport *report = sighting->report;
    struct point checkpoint = point_from(report ? report->checkpoint : NULL);
    return json_pack(
        "{s:o, s:o, s:s, s:o, s:o, s:o, s:o, s:o}", "address", text_of(sighting->address), "shard",
        number_or_null(sighting->index, sighting->numbered), "state", phase_name(report), "step",
        number_or_null(report ? point_from(report->point).step : 0, report != NULL), "value_bytes",
        number_or_null(report ? report->value_bytes : 0, report != NULL), "rows",
        number_or_null(report ? report->rows : 0, report != NULL), "checkpoint_step",
        number_or_null(checkpoint.step, checkpoint.job != 0), "error",
        text_or_null(report ? report->checkpoint_failure : sighting->loss));
}

static const char *job_state(const struct sighting *sightings, uint32_t count,
                             const Pb__ShardReport *lead, const json_t *status)
{
    for (uint32_t i = 0; i < count; i++) {
        const Pb__ShardReport *report = sightings[i].report;
        if (!report)
            return "shard unreachable";
        if (lead->phase == PB__PHASE__ENDED && lead->unstored)
            return "ended, and not stored";
        if (lead->phase == PB__PHASE__ENDED)
            return "ended";
        if (report->phase != lead->phase || report->phase == PB__PHASE__LOADING)
            return point_from(lead->point).step > 0 ? "recovering" : "starting";
    }
    if (lead->phase == PB__PHASE__EMPTY)
        return count > 0 ? "no job" : "not placed";
    bool manned = lead->worker_count > 0 || json_array_size(json_object_get(status, "workers")) > 0;
    return manned && !integer_at(status, "workers_missing") ? "running" : "waiting for workers";
}

/* The lowest shard that holds a job speaks for it. */
static const Pb__ShardReport *find_lead(const struct sighting *sightings, uint32_t count)
{
    static const Pb__ShardReport nothing = PB__SHARD_REPORT__INIT;
    const Pb__ShardReport *lead = &nothing;
    for (uint32_t i = 0, lowest = UINT32_MAX; i < count; i++) {
        const Pb__ShardReport *report = sightings[i].report;
        if (report && report->phase != PB__PHASE__EMPTY && sightings[i].index < lowest) {
            lead = report;
            lowest = sightings[i].index;
        }
    }
    return lead;
}

struct sighting sighting_of(const struct terminal *terminal, const Pb__ShardReport *report)
{
    const struct remote *remote = &terminal->remote;
    bool placed = remote->post.set != 0;
    return (struct sighting){remote->address.text, placed || remote->welcomed,
                             placed ? remote->post.part : remote->index, report,
                             terminal->loss.text};
}

json_t *status_of(const char *name, const struct sighting *sightings, uint32_t count)
{
    const Pb__ShardReport *lead = find_lead(sightings, count);
    struct point point = point_from(lead->point), checkpoint = point_from(lead->checkpoint);
    json_t *status = json_pack(
        "{s:s, s:n, s:I, s:o, s:I, s:o, s:o, s:I, s:s?, s:I, s:I, s:i, s:o, s:[], s:[], s:[]}",
        "name", name, "state", "step", (json_int_t)point.step, "steps",
        number_or_null(lead->steps, lead->steps > 0), "samples", (json_int_t)point.position,
        "total_samples", number_or_null(lead->total_samples, lead->total_samples > 0), "job",
        point.job ? json_sprintf("%016" PRIx64, point.job) : json_null(), "generation",
        (json_int_t)point.generation, "mode",
        !point.job    ? NULL
        : lead->async ? "async"
                      : "sync",
        "variables", (json_int_t)lead->variables, "parameters", (json_int_t)lead->parameters,
        "rows", 0, "checkpoint_step", number_or_null(checkpoint.step, checkpoint.job != 0),
        "tables", "workers", "shards");
    merge_workers(status, &(Pb__ShardReport)PB__SHARD_REPORT__INIT);
    for (uint32_t i = 0; i < count; i++) {
        const Pb__ShardReport *report = sightings[i].report;
        json_array_append_new(json_object_get(status, "shards"), describe_shard(&sightings[i]));
        if (report)
            merge_workers(status, report);
        if (report && point_from(report->point).job == point.job) {
            add_integer(status, "rows", report->rows);
            merge_tables(json_object_get(status, "tables"), report);
        }
    }
    json_object_set_new(status, "state", json_string(job_state(sightings, count, lead, status)));
    return status;
}

json_t *status_merge(const struct console *console)
{
    struct sighting sightings[MAX_SHARDS];
    uint32_t count = console_lacks_placement(console) ? 0 : console->shards.count;
    for (uint32_t i = 0; i < count; i++)
        sightings[i] = sighting_of(&console->terminals[i], console->terminals[i].report);
    json_t *status = status_of(console->job, sightings, count);
    if (console->roll.charter)
        json_object_set_new(status, "set", members_describe(&console->roll, console->job));
    struct error running = jobs_describe(console, true);
    if (running.text[0] && !jobs_is_held(console, console->job) && !string_at(status, "job"))
        json_object_set_new(status, "hint",
                            json_sprintf("The shards run %s; choose with --job", running.text));
    return status;
}

/* ---- Text */

struct error status_title(const json_t *status)
{
    struct error title;
    const char *name = string_at(status, "name");
    bool named = !job_name_is_default(name);
    error_format(&title, "%s%s%s, generation %lld, %s", named ? name : "", named ? ", " : "",
                 string_at(status, "job"), integer_at(status, "generation"),
                 string_at(status, "mode"));
    return title;
}

static struct error describe_model(const json_t *status)
{
    size_t tables = json_array_size(json_object_get(status, "tables"));
    struct error text = {""};
    if (tables == 0 || integer_at(status, "variables") > 0)
        error_format(&text, "%lld parameters in %lld variables%s", integer_at(status, "parameters"),
                     integer_at(status, "variables"), tables > 0 ? ", " : "");
    if (tables > 0)
        error_append(&text, "%lld rows in %zu table%s", integer_at(status, "rows"), tables,
                     plural(tables));
    return text;
}

static void print_job(const json_t *status)
{
    printf("State: %s", string_at(status, "state"));
    if (integer_at(status, "workers_missing"))
        printf(" (%lld more)", integer_at(status, "workers_missing"));
    putchar('\n');
    if (string_at(status, "hint"))
        puts(string_at(status, "hint"));
    if (!string_at(status, "job"))
        return;
    printf("Job: %s, %s\n", status_title(status).text, describe_model(status).text);
    printf("Step: %lld", integer_at(status, "step"));
    if (integer_at(status, "steps"))
        printf(" of %lld", integer_at(status, "steps"));
    printf("\nSamples: %lld", integer_at(status, "samples"));
    if (integer_at(status, "total_samples"))
        printf(" of %lld", integer_at(status, "total_samples"));
    if (json_is_null(json_object_get(status, "checkpoint_step")))
        printf("\nLast checkpoint: none\n");
    else
        printf("\nLast checkpoint: step %lld\n", integer_at(status, "checkpoint_step"));
    printf("Dropped gradients: %lld late, %lld not finite\nEvictions: %lld\n",
           integer_at(status, "late_steps"), integer_at(status, "non_finite_steps"),
           integer_at(status, "evictions"));
}

static void print_worker(const json_t *worker)
{
    const char *host = string_at(worker, "host");
    printf("%6lld  %s%*s %10.1f %5lld %6lld %11lld", integer_at(worker, "id"), host,
           columns_of(host) < 28 ? 28 - columns_of(host) : 0, "",
           real_at(worker, "samples_per_second"), integer_at(worker, "lag_steps"),
           integer_at(worker, "late_steps"), integer_at(worker, "non_finite_steps"));
    if (true_at(worker, "observer"))
        printf("  observer");
    if (json_object_get(worker, "rank"))
        printf("  rank %lld", integer_at(worker, "rank"));
    if (string_at(worker, "call"))
        printf("  %s %s", true_at(worker, "in_call") ? "in" : "after", string_at(worker, "call"));
    if (real_at(worker, "awaited_seconds") >= 1)
        printf("  awaited for %.0f s", real_at(worker, "awaited_seconds"));
    if (real_at(worker, "silent_seconds") >= 2)
        printf("  silent for %.0f s", real_at(worker, "silent_seconds"));
    putchar('\n');
}

static void print_tables(const json_t *tables)
{
    int column = 20;
    for (size_t i = 0; i < json_array_size(tables); i++) {
        int length = columns_of(string_at(json_array_get(tables, i), "name"));
        column = length > column ? length : column;
    }
    if (json_array_size(tables) > 0)
        printf("\n%-*s %6s %12s %12s %10s %12s %10s\n", column, "table", "width", "rows", "on disk",
               "MiB", "evicted", "refused");
    for (size_t i = 0; i < json_array_size(tables); i++) {
        const json_t *table = json_array_get(tables, i);
        printf("%s%*s %6lld %12lld %12lld %10.1f %12lld %10lld\n", string_at(table, "name"),
               column - columns_of(string_at(table, "name")), "", integer_at(table, "width"),
               integer_at(table, "rows"), integer_at(table, "cold_rows"),
               real_at(table, "memory_bytes") / MIB, integer_at(table, "evicted"),
               integer_at(table, "refused"));
    }
}

static void print_shard(const json_t *shard, bool has_tables)
{
    if (json_is_null(json_object_get(shard, "shard")))
        printf("%6s", "?");
    else
        printf("%6lld", integer_at(shard, "shard"));
    printf("  %-28s %-11s %10.1f", string_at(shard, "address"), string_at(shard, "state"),
           real_at(shard, "value_bytes") / MIB);
    if (has_tables)
        printf(" %12lld", integer_at(shard, "rows"));
    if (string_at(shard, "error"))
        printf("  %s", string_at(shard, "error"));
    putchar('\n');
}

static void print_line(void *context UNUSED, const char *line)
{
    puts(line);
}

static void print_text(const json_t *status)
{
    const json_t *workers = json_object_get(status, "workers"),
                 *shards = json_object_get(status, "shards");
    const json_t *set = json_object_get(status, "set");
    print_job(status);
    if (set)
        members_summarize(set, print_line, NULL);
    print_tables(json_object_get(status, "tables"));
    if (json_array_size(workers) > 0)
        printf("\n%6s  %-28s %10s %5s %6s %11s\n", "worker", "host", "samples/s", "lag", "late",
               "not finite");
    for (size_t i = 0; i < json_array_size(workers); i++)
        print_worker(json_array_get(workers, i));
    bool has_tables = json_array_size(json_object_get(status, "tables")) > 0;
    if (json_array_size(shards) > 0)
        printf("\n%6s  %-28s %-11s %10s%s\n", set ? "part" : "shard", "address", "state", "MiB",
               has_tables ? "         rows" : "");
    for (size_t i = 0; i < json_array_size(shards); i++)
        print_shard(json_array_get(shards, i), has_tables);
    if (set)
        members_print(set);
}

void status_print_json(const json_t *status)
{
    json_dumpf(status, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
}

int status_show(const struct console *console, bool json, struct error *error)
{
    bool any = console->roll.charter != NULL;
    for (uint32_t i = 0; i < console->shards.count; i++)
        any |= console->terminals[i].report != NULL;
    if (!any)
        return console_check(console, error);
    json_t *status = status_merge(console);
    if (!status)
        return error_set(error, "out of memory");
    (json ? status_print_json : print_text)(status);
    json_decref(status);
    if (!job_name_is_default(console->job) && jobs_check_known(console, error) < 0)
        return -1;
    return console_check(console, error) < 0 ? -1 : console_check_set(console, error);
}
