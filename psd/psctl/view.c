#include "psd/psctl/view.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "psd/psctl/members.h"

#define MIN_HOST_COLUMNS 12
#define MAX_HOST_COLUMNS 40
#define OTHER_COLUMNS 64 /* of a row, with a short remark */
#define NAMED_SHARDS 3   /* on a terminal */

#define CLEAR_LINE "\033[2K"
#define CLEAR_BELOW "\033[J"
#define REVERSE "\033[7m"
#define PLAIN "\033[m"

#define append(line, format, ...) error_format(line, "%s" format, (line)->text, __VA_ARGS__)

/* ---- Lines */

/* Returns how many bytes of the text fit in `*columns`, and leaves there how many they take. */
static int fit(const char *text, unsigned *columns)
{
    unsigned used = 0;
    const char *next = text;
    while (*next) {
        wchar_t code = 0;
        mbstate_t state = {0};
        size_t size = mbrtowc(&code, next, strnlen(next, MB_LEN_MAX), &state);
        int width = size <= MB_LEN_MAX ? wcwidth(code) : 1;
        if (used + (unsigned)abs(width) > *columns)
            break;
        used += (unsigned)abs(width);
        next += size <= MB_LEN_MAX ? size : 1;
    }
    *columns = used;
    return (int)(next - text);
}

/* No newline follows the last row of a terminal, which would scroll it. */
static void put_line(struct view *view, const char *text, bool marked)
{
    unsigned columns = view->columns;
    if (view->rows == 0)
        fprintf(view->out, "%s\n", text);
    else if (view->used_rows < view->rows)
        fprintf(view->out, CLEAR_LINE "%s%.*s%s%s", marked ? REVERSE : "", fit(text, &columns),
                text, marked ? PLAIN : "", view->used_rows + 1 < view->rows ? "\r\n" : "");
    view->used_rows++;
}

/* About three digits. */
static int decimals_of(double value)
{
    return value >= 99.95 || value == 0 ? 0 : 1 + (value < 9.995);
}

/* ---- The job */

static double seconds_left(const json_t *status, const char *done, const char *all,
                           const char *rate)
{
    if (!integer_at(status, all) || real_at(status, rate) <= 0)
        return INFINITY;
    return fmax(0, real_at(status, all) - real_at(status, done)) / real_at(status, rate);
}

static void put_progress(struct view *view, const json_t *status)
{
    struct error line;
    error_format(&line, "Step: %lld", integer_at(status, "step"));
    if (integer_at(status, "steps"))
        append(&line, " of %lld", integer_at(status, "steps"));
    double steps = real_at(status, "steps_per_second");
    double samples = real_at(status, "samples_per_second");
    if (known_at(status, "steps_per_second"))
        append(&line, ", %.*f steps/s, %.*f samples/s", decimals_of(steps), steps,
               decimals_of(samples), samples);
    double left = fmin(seconds_left(status, "step", "steps", "steps_per_second"),
                       seconds_left(status, "samples", "total_samples", "samples_per_second"));
    if (isfinite(left)) {
        append(&line, "%s", ", ");
        append_duration(&line, left);
        append(&line, "%s", " left");
    }
    put_line(view, line.text, false);
    error_format(&line, "Checkpoint: none");
    if (known_at(status, "checkpoint_step"))
        error_format(&line, "Checkpoint: step %lld", integer_at(status, "checkpoint_step"));
    append(&line, "   Evictions: %lld   Dropped: %lld late, %lld not finite",
           integer_at(status, "evictions"), integer_at(status, "late_steps"),
           integer_at(status, "non_finite_steps"));
    put_line(view, line.text, false);
}

static void put_verdict(struct view *view, const json_t *status)
{
    const json_t *ids = json_object_get(status, "stragglers"), *worst = NULL;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_t *worker =
            status_worker(status, (uint32_t)json_integer_value(json_array_get(ids, i)));
        if (real_at(worker, "waited_for_share") > real_at(worst, "waited_for_share"))
            worst = worker;
    }
    struct error line;
    error_format(&line, "Straggler: %s", json_is_array(ids) ? "none" : "not known yet");
    if (worst) {
        error_format(&line, "Straggler: worker %lld held up others for %.0f%% of the last ",
                     integer_at(worst, "id"), 100 * real_at(worst, "waited_for_share"));
        append_duration(&line, real_at(worst, "window_seconds"));
    }
    if (json_array_size(ids) > 1)
        append(&line, " (and %zu more)", json_array_size(ids) - 1);
    put_line(view, line.text, false);
}

static void put_troubles(struct view *view, const json_t *shards)
{
    struct error line;
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(shards); i++) {
        const json_t *shard = json_array_get(shards, i);
        if (!string_at(shard, "error") || (count++ >= NAMED_SHARDS && view->rows))
            continue;
        error_format(&line, "Shard at %s: %s%s", string_at(shard, "address"),
                     known_at(shard, "step") ? "its checkpoint failed: " : "",
                     string_at(shard, "error"));
        put_line(view, line.text, false);
    }
    error_format(&line, "%zu shards in all have trouble", count);
    if (count > NAMED_SHARDS && view->rows)
        put_line(view, line.text, false);
}

static void put_plain_line(void *view, const char *text)
{
    put_line(view, text, false);
}

static void put_job(struct view *view, const json_t *status)
{
    const json_t *shards = json_object_get(status, "shards");
    size_t workers = json_array_size(json_object_get(status, "workers"));
    struct error line;
    error_format(&line, "%s  State: %s", view->clock, string_at(status, "state"));
    if (integer_at(status, "workers_missing"))
        append(&line, " (%lld more)", integer_at(status, "workers_missing"));
    put_line(view, line.text, false);
    if (string_at(status, "job")) {
        error_format(&line, "Job: %s, %zu worker%s, %zu shard%s", status_title(status).text,
                     workers, plural(workers), json_array_size(shards),
                     plural(json_array_size(shards)));
        put_line(view, line.text, false);
        put_progress(view, status);
    } else if (*view->farewell) {
        put_line(view, view->farewell, false);
    }
    if (string_at(status, "hint"))
        put_line(view, string_at(status, "hint"), false);
    if (workers > 0)
        put_verdict(view, status);
    if (json_object_get(status, "set"))
        members_summarize(json_object_get(status, "set"), put_plain_line, view);
    put_troubles(view, shards);
}

/* ---- Workers */

static void append_cell(struct error *line, int width, const json_t *worker, const char *key,
                        double scale)
{
    double value = real_at(worker, key) * scale;
    if (known_at(worker, key))
        append(line, " %*.*f", width, decimals_of(value), value);
    else
        append(line, " %*s", width, "-");
}

static void append_remark(struct error *line, const json_t *worker)
{
    if (true_at(worker, "observer"))
        append(line, "  %s", "observer");
    else if (real_at(worker, "silent_seconds") >= 2)
        append(line, "  silent %.0f s", real_at(worker, "silent_seconds"));
    else if (true_at(worker, "left_behind"))
        append(line, "  misses %.0f%%", 100 * real_at(worker, "missed_share"));
    else if (true_at(worker, "straggler"))
        append(line, "  %s", "straggler");
    else if (real_at(worker, "awaited_seconds") >= 2)
        append(line, "  awaited %.0f s", real_at(worker, "awaited_seconds"));
}

/* A name that is too long loses its middle, since hosts and pids differ most at their ends. */
static void append_host(struct error *line, const char *host, unsigned columns)
{
    unsigned used = columns, head = columns / 3;
    if (host[fit(host, &used)]) {
        int size = fit(host, &head);
        append(line, "%.*s~", size, host);
        columns -= head + 1;
        do {
            host++;
            used = columns;
        } while ((*host & 0xC0) == 0x80 || host[fit(host, &used)]);
    }
    append(line, "%s%*s", host, (int)(columns - used), "");
}

static void put_worker(struct view *view, const json_t *worker, unsigned host_columns)
{
    struct error line;
    bool straggles = true_at(worker, "straggler");
    error_format(&line, "%c%5lld  ", straggles ? '*' : ' ', integer_at(worker, "id"));
    append_host(&line, string_at(worker, "host"), host_columns);
    if (known_at(worker, "waited_for_share"))
        append(&line, " %9.0f%%", 100 * real_at(worker, "waited_for_share"));
    else
        append(&line, " %10s", "-");
    append_cell(&line, 8, worker, "step_seconds", 1000);
    append_cell(&line, 10, worker, "samples_per_second", 1);
    append_cell(&line, 6, worker, "bytes_per_second", 1.0 / MIB);
    append_cell(&line, 6, worker, "staleness_updates", 1);
    append_remark(&line, worker);
    put_line(view, line.text, straggles);
}

static double urgency_of(const json_t *worker)
{
    return 4 * true_at(worker, "straggler") + 2 * (real_at(worker, "silent_seconds") >= 2) +
           true_at(worker, "left_behind") + real_at(worker, "waited_for_share");
}

static int by_urgency(const void *a, const void *b)
{
    const json_t *x = *(const json_t *const *)a, *y = *(const json_t *const *)b;
    if (urgency_of(x) != urgency_of(y))
        return urgency_of(x) > urgency_of(y) ? -1 : 1;
    return integer_at(x, "id") < integer_at(y, "id") ? -1 : 1;
}

static unsigned host_columns_of(const struct view *view, const json_t *workers)
{
    unsigned room = UINT_MAX, widest = (unsigned)strlen("host");
    if (view->rows)
        room = (unsigned)min_u64(max_u64(view->columns, OTHER_COLUMNS + MIN_HOST_COLUMNS) -
                                     OTHER_COLUMNS,
                                 MAX_HOST_COLUMNS);
    for (size_t i = 0; i < json_array_size(workers); i++) {
        unsigned columns = UINT_MAX;
        fit(string_at(json_array_get(workers, i), "host"), &columns);
        widest = (unsigned)max_u64(widest, columns);
    }
    return (unsigned)min_u64(widest, room);
}

/* Where not all fit, those who matter most come first. */
static void put_workers(struct view *view, const json_t *workers)
{
    size_t count = json_array_size(workers), shown = count;
    const json_t **rows = count ? calloc(count, sizeof(json_t *)) : NULL;
    if (!rows)
        return;
    for (size_t i = 0; i < count; i++)
        rows[i] = json_array_get(workers, i);
    unsigned host_columns = host_columns_of(view, workers);
    struct error line;
    error_format(&line, "worker  %-*s %10s %8s %10s %6s %6s", (int)host_columns, "host",
                 "waited for", "step ms", "samples/s", "MiB/s", "stale");
    put_line(view, "", false);
    put_line(view, line.text, false);
    if (view->rows && view->used_rows + count > view->rows) {
        shown = max_u64(view->rows, view->used_rows + 2) - view->used_rows - 1;
        qsort(rows, count, sizeof(json_t *), by_urgency);
    }
    for (size_t i = 0; i < shown; i++)
        put_worker(view, rows[i], host_columns);
    error_format(&line, "        and %zu more", count - shown);
    if (shown < count)
        put_line(view, line.text, false);
    free(rows);
}

void view_print(struct view *view, const json_t *status)
{
    view->used_rows = 0;
    put_job(view, status);
    put_workers(view, json_object_get(status, "workers"));
    if (view->rows == 0)
        fputc('\n', view->out);
    else if (view->used_rows < view->rows)
        fputs(CLEAR_BELOW, view->out);
}
