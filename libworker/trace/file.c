/* A trace in Chrome's JSON format, with one event on each line. Times are whole microseconds of
 * shard 0's clock, which a viewer's doubles hold exactly, so that slices nest there as they do
 * here.
 *
 * The first line names the job. A file of the same job is added to, so that workers can share it.
 * If its lock cannot be had, the trace goes to PATH.PID, and the write fails with EWOULDBLOCK.
 */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "libworker/trace/trace.h"
#include "proto/base/atomic_file.h"
#include "proto/base/forks.h"
#include "proto/base/text.h"
#include "proto/net/net.h"
#include "proto/pages.h"

#define METADATA(name) "{\"ph\":\"M\",\"name\":\"" name "\",\"pid\":%u,\"tid\":%u,\"args\":{"
#define OPENING                                                                                    \
    "{\"traceEvents\":[" METADATA("psd_trace") "\"format\":1,\"job\":\"%s\",\"shards_us\":["
#define ENDING "]}\n"

/* Viewers drop a slice that overlaps another in part, so it moves to a further row of its track. */
#define ROWS 16
#define DEPTH 32

/* Shards have the first pids. Then each generation, in which ids start again, has this many. */
#define WORKER_PIDS 1000000
#define GENERATIONS 2000

/* What two workers make of one shard's clock may differ by this much, and their slices with it. */
#define SEAM_US 1000

/* Whoever holds the file's lock touches it after so many lines, and is given up on once it has been
 * still for this long. */
#define LINES_PER_TOUCH 65536
#define LOCK_PATIENCE_NS 10000000000
#define LOCK_PAUSE_US 10000

struct period {
    int64_t from_us, until_us; /* empty if the first is greater */
};

#define NO_PERIOD                                                                                  \
    {                                                                                              \
        (int64_t)1 << 52, 0                                                                        \
    }

struct writer {
    lw_trace *trace;
    struct atomic_file *file;
    int failure; /* an errno */
    uint32_t pid;
    char opening[160]; /* of the first line: what it has in common with the job's other workers */

    FILE *old;             /* of the same job and past its first line, or NULL */
    struct period covered; /* by its slices of the shards */
    uint64_t crowded_out;
};

static void put(struct writer *writer, const char *text, size_t length)
{
    struct error ignored;
    if (!writer->failure && atomic_file_write(writer->file, text, length, &ignored) < 0)
        writer->failure = errno;
}

static void PRINTF_LIKE(2, 3) put_format(struct writer *writer, const char *format, ...)
{
    struct error line;
    va_list arguments;
    va_start(arguments, format);
    error_format_list(&line, format, arguments);
    va_end(arguments);
    put(writer, line.text, strlen(line.text));
}

/* Makes the inside of a JSON string of clean text, in up to twice its bytes, and returns its end.
 * This is all that the library needs of JSON, so it links no parser. */
static char *escape(char *to, const char *text)
{
    for (; *text; text++) {
        if (*text == '"' || *text == '\\')
            *to++ = '\\';
        *to++ = *text;
    }
    return to;
}

/* `what` is "process" or "thread". */
static void put_name(struct writer *writer, const char *what, uint32_t pid, uint32_t tid,
                     struct error *name, uint32_t place)
{
    char escaped[2 * sizeof name->text];
    text_clean(name->text);
    put_format(writer, "," METADATA("%s_name") "\"name\":\"", what, pid, tid);
    put(writer, escaped, (size_t)(escape(escaped, name->text) - escaped));
    put_format(writer, "\"}}\n," METADATA("%s_sort_index") "\"sort_index\":%u}}\n", what, pid, tid,
               place);
}

/* ---- Slices. From here on their times are the file's. */

static uint32_t track_number(const struct slice *slice)
{
    return (uint32_t)slice->track * (MAX_LANES + 1) + slice->lane;
}

static bool same_track(const struct slice *a, const struct slice *b)
{
    return a->shard == b->shard && track_number(a) == track_number(b);
}

static int compare_slices(const void *left, const void *right)
{
    const struct slice *a = left, *b = right;
    if (!same_track(a, b))
        return a->shard != b->shard ? a->shard - b->shard
                                    : (int)track_number(a) - (int)track_number(b);
    if (a->begin_ns != b->begin_ns)
        return a->begin_ns < b->begin_ns ? -1 : 1;
    return (a->end_ns < b->end_ns) - (a->end_ns > b->end_ns);
}

static int64_t begin_us(const struct slice *slice)
{
    return slice->begin_ns / 1000;
}

static int64_t end_us(const struct slice *slice)
{
    return slice->end_ns / 1000;
}

/* Returns the period that the shards' slices cover. */
static struct period put_on_common_clock(lw_trace *trace, size_t count)
{
    struct period period = NO_PERIOD;
    for (struct slice *slice = trace->slices; slice < trace->slices + count; slice++) {
        if (trace->shards) {
            int64_t begin_ns = far_clock_at(&trace->shards[0].clock, slice->begin_ns);
            int64_t end_ns = far_clock_at(&trace->shards[0].clock, slice->end_ns);
            slice->begin_ns = begin_ns > 0 ? begin_ns : 0; /* before that host was switched on */
            slice->end_ns = end_ns > slice->begin_ns ? end_ns : slice->begin_ns;
        }
        if (slice->shard && begin_us(slice) < period.from_us)
            period.from_us = begin_us(slice);
        if (slice->shard && end_us(slice) > period.until_us)
            period.until_us = end_us(slice);
    }
    qsort(trace->slices, count, sizeof *trace->slices, compare_slices);
    return period;
}

static char *append_number(char *to, const char *label, uint64_t number)
{
    char digits[20], *first = digits + sizeof digits;
    do
        *--first = (char)('0' + number % 10);
    while (number /= 10);
    return mempcpy(stpcpy(to, label), first, (size_t)(digits + sizeof digits - first));
}

/* Half a million of these may stand between a job's end and the exit, so it avoids printf(). */
static void put_slice(struct writer *writer, const struct slice *slice, uint32_t pid, uint32_t tid)
{
    char line[2 * TRACE_NAME_BYTES + 320];
    char *end = stpcpy(line, ",{\"ph\":\"X\",\"name\":\"");
    end = escape(end, trace_text(writer->trace, slice->name));
    if (slice->numbered)
        end = append_number(end, " ", (uint64_t)slice->step);
    end = stpcpy(end, slice->shard ? "\",\"cat\":\"shard\"" : "\",\"cat\":\"worker\"");
    end = append_number(end, ",\"pid\":", pid);
    end = append_number(end, ",\"tid\":", tid);
    end = append_number(end, ",\"ts\":", (uint64_t)begin_us(slice));
    end = append_number(end, ",\"dur\":", (uint64_t)(end_us(slice) - begin_us(slice)));
    if (slice->step >= 0) {
        end = append_number(end, ",\"args\":{\"step\":", (uint64_t)slice->step);
        if (slice->worker)
            end = append_number(end, ",\"worker\":", slice->worker);
        if (slice->bytes)
            end = append_number(end, ",\"bytes\":", slice->bytes);
        *end++ = '}';
    }
    end = stpcpy(end, "}\n");
    put(writer, line, (size_t)(end - line));
}

struct row {
    int64_t ends_ns[DEPTH]; /* of the slices that are open, the outermost first */
    unsigned depth;
    bool named;
};

static bool row_takes(struct row *row, const struct slice *slice)
{
    while (row->depth > 0 && row->ends_ns[row->depth - 1] <= slice->begin_ns)
        row->depth--;
    if (row->depth == DEPTH || (row->depth > 0 && row->ends_ns[row->depth - 1] < slice->end_ns))
        return false;
    row->ends_ns[row->depth++] = slice->end_ns;
    return true;
}

static void name_row(struct writer *writer, const struct slice *slice, uint32_t pid, uint32_t tid,
                     unsigned row)
{
    struct error name;
    error_format(&name, "%s", trace_text(writer->trace, slice->track));
    if (slice->lane)
        error_append(&name, ", lane %d", slice->lane - 1);
    if (row > 0)
        error_append(&name, " (%u)", row + 1);
    put_name(writer, "thread", pid, tid, &name, tid);
}

static bool is_covered(const struct writer *writer, const struct slice *slice)
{
    return slice->shard && end_us(slice) + SEAM_US >= writer->covered.from_us &&
           begin_us(slice) - SEAM_US <= writer->covered.until_us;
}

static void put_track(struct writer *writer, struct slice *first, const struct slice *end)
{
    struct row rows[ROWS] = {0};
    uint32_t pid = first->shard ? first->shard : writer->pid;
    for (struct slice *slice = first; slice < end; slice++) {
        /* A lane does one thing at a time, whatever a new reading of its clock makes of that. */
        if (slice->shard && slice > first && slice->begin_ns < slice[-1].end_ns) {
            slice->begin_ns = slice[-1].end_ns;
            slice->end_ns = slice->end_ns > slice->begin_ns ? slice->end_ns : slice->begin_ns;
        }
        if (is_covered(writer, slice))
            continue;
        unsigned row = 0;
        while (row < ROWS && !row_takes(&rows[row], slice))
            row++;
        if (row == ROWS) {
            writer->crowded_out++;
            continue;
        }
        uint32_t tid = MAX_SHARDS + 1 + track_number(slice) * ROWS + row; /* no shard's pid */
        if (!rows[row].named)
            name_row(writer, slice, pid, tid, row);
        rows[row].named = true;
        put_slice(writer, slice, pid, tid);
    }
}

/* ---- Processes */

static void put_processes(struct writer *writer, size_t count)
{
    const lw_trace *trace = writer->trace;
    struct error name;
    for (uint32_t i = 0; i < trace->shard_count; i++) {
        const struct traced_shard *shard = &trace->shards[i];
        struct clock_reading clock = far_clock_latest(&shard->clock);
        if (shard->clock.count == 0)
            continue;
        error_format(&name, "%s", trace_text(trace, shard->name));
        if (shard->lost > 0)
            error_append(&name, ", %" PRIu64 " slices dropped", shard->lost);
        put_name(writer, "process", i + 1, 0, &name, WORKER_PIDS + i);
        put_format(
            writer,
            "," METADATA("psd_shard") "\"shard\":%u,\"ahead_us\":%" PRId64 ",\"error_us\":%" PRId64
                                      ",\"dropped\":%" PRIu64 "}}\n",
            writer->pid, 0, i, clock.offset_ns / 1000, clock.error_ns / 1000 + 1, shard->lost);
    }
    char host[80];
    net_process_name(host, sizeof host);
    if (trace->worker)
        error_format(&name, "worker %u (%s)", trace->worker, host);
    else
        error_format(&name, "worker (%s)", host);
    uint64_t dropped = trace->added - count + writer->crowded_out;
    if (dropped > 0)
        error_append(&name, ", %" PRIu64 " slices dropped", dropped);
    put_name(writer, "process", writer->pid, 0, &name, trace->worker % WORKER_PIDS);
}

/* ---- The file */

/* Fails with EWOULDBLOCK if the holder has stopped. */
static int await_lock(int fd)
{
    struct timespec touched = {0};
    uint64_t since_ns = monotonic_ns();
    while (flock(fd, LOCK_EX | LOCK_NB) < 0) {
        if (errno != EWOULDBLOCK || monotonic_ns() - since_ns > LOCK_PATIENCE_NS)
            return -1;
        usleep(LOCK_PAUSE_US);
        struct stat status;
        if (fstat(fd, &status) == 0 && memcmp(&status.st_mtim, &touched, sizeof touched) != 0) {
            touched = status.st_mtim;
            since_ns = monotonic_ns();
        }
    }
    return 0;
}

/* Keeps others from replacing the file until the result is closed. NULL for a pipe or a device, and
 * with *stuck if another process does not let go of it. */
static FILE *lock_file(const char *path, bool *stuck)
{
    struct stat named, held;
    while (stat(path, &named) < 0 || S_ISREG(named.st_mode)) {
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
        if (!file) {
            if (fd >= 0)
                close(fd);
            return NULL;
        }
        bool locked = await_lock(fd) == 0;
        *stuck = !locked && errno == EWOULDBLOCK;
        if (*stuck) {
            fclose(file);
            return NULL;
        }
        if (locked ? fstat(fd, &held) < 0 || stat(path, &named) < 0 || held.st_ino == named.st_ino
                   : errno != EINTR) /* this file system has no locks */
            return file;
        fclose(file);
    }
    return NULL;
}

static void recognise(struct writer *writer, FILE *file)
{
    char line[256], ending[sizeof ENDING] = "", *end = NULL;
    if (fseek(file, 1 - (long)sizeof ending, SEEK_END) < 0 || !fgets(ending, sizeof ending, file) ||
        strcmp(ending, ENDING) != 0 || fseek(file, 0, SEEK_SET) < 0 ||
        !fgets(line, sizeof line, file) ||
        strncmp(line, writer->opening, strlen(writer->opening)) != 0)
        return;
    writer->old = file;
    writer->covered.from_us = strtoll(line + strlen(writer->opening), &end, 10);
    writer->covered.until_us = strtoll(end + (*end == ','), NULL, 10);
}

static void copy_old_events(struct writer *writer)
{
    char *line = NULL;
    size_t room = 0, lines = 0;
    for (ssize_t length; (length = getline(&line, &room, writer->old)) > 0 && line[0] == ',';) {
        put(writer, line, (size_t)length);
        if (++lines % LINES_PER_TOUCH == 0)
            futimens(fileno(writer->old), NULL);
    }
    if (ferror(writer->old))
        writer->failure = EIO;
    free(line);
}

static void put_events(struct writer *writer)
{
    lw_trace *trace = writer->trace;
    size_t count = min_u64(trace->added, TRACE_SLICES);
    for (uint32_t i = 0; i < trace->name_count; i++)
        text_clean(trace->text + trace->name_starts[i]);
    struct period own = put_on_common_clock(trace, count), old = writer->covered;
    put_format(writer, "%s%" PRId64 ",%" PRId64 "]}}\n", writer->opening,
               own.from_us < old.from_us ? own.from_us : old.from_us,
               own.until_us > old.until_us ? own.until_us : old.until_us);
    if (writer->old)
        copy_old_events(writer);
    for (struct slice *first = trace->slices, *end = first; first < trace->slices + count;
         first = end) {
        while (end < trace->slices + count && same_track(end, first))
            end++;
        put_track(writer, first, end);
    }
    put_processes(writer, count);
    put(writer, ENDING, strlen(ENDING));
}

/* Reorders the slices, so it comes last. A failure sets errno. */
static int write_trace(lw_trace *trace)
{
    struct writer writer = {
        .trace = trace,
        .pid = (uint32_t)(trace->generation % GENERATIONS + 1) * WORKER_PIDS +
               trace->worker % WORKER_PIDS,
        .covered = NO_PERIOD,
    };
    char job[40] = "";
    if (trace->worker) /* a restarted shard 0 may have another clock, so that is another trace */
        snprintf(job, sizeof job, "%016" PRIx64 "-%016" PRIx64, trace->job,
                 trace->shards[0].instance);
    snprintf(writer.opening, sizeof writer.opening, OPENING, 1, 0, job);
    bool stuck = false;
    FILE *lock = trace->worker ? lock_file(trace->path, &stuck) : NULL;
    if (lock)
        recognise(&writer, lock);
    char beside[PATH_MAX + 16];
    snprintf(beside, sizeof beside, "%s.%d", trace->path, (int)getpid());
    struct error ignored;
    writer.file = atomic_file_open(stuck ? beside : trace->path, &ignored);
    writer.failure = writer.file ? 0 : errno;
    put_events(&writer);
    if (writer.failure)
        atomic_file_discard(writer.file);
    else if (atomic_file_commit(writer.file, &ignored) < 0)
        writer.failure = errno;
    if (lock) {
        flock(fileno(lock), LOCK_UN); /* a child that was forked meanwhile has it open too */
        fclose(lock);
    }
    errno = stuck && !writer.failure ? EWOULDBLOCK : writer.failure;
    return errno ? -1 : 0;
}

/* ---- Opening and closing */

#define RING_BYTES (TRACE_SLICES * sizeof(struct slice))

/* The program may change its folder before the end. */
static char *absolute(const char *path)
{
    if (path[0] == '/')
        return strdup(path);
    char *folder = getcwd(NULL, 0), *whole = NULL;
    if (folder && asprintf(&whole, "%s/%s", folder, path) < 0)
        whole = NULL;
    free(folder);
    return whole;
}

static void release(lw_trace *trace)
{
    int code = errno;
    pthread_mutex_destroy(&trace->lock);
    pages_free(trace->slices, RING_BYTES);
    free(trace->text);
    free(trace->shards);
    free(trace->path);
    free(trace);
    errno = code;
}

lw_trace *lw_trace_open(const char *path)
{
    struct error ignored;
    if (!path || !path[0]) {
        errno = ENOENT;
        return NULL;
    }
    lw_trace *trace = atomic_file_check(path, &ignored) == 0 ? calloc(1, sizeof *trace) : NULL;
    if (!trace)
        return NULL;
    pthread_mutex_init(&trace->lock, NULL);
    trace->pid = forks_pid();
    trace->path = absolute(path);
    trace->slices = pages_alloc(RING_BYTES);
    trace->text = malloc(TRACE_TEXT_BYTES);
    if (!trace->path || !trace->slices || !trace->text) {
        release(trace);
        return NULL;
    }
    trace_name(trace, "(too many names)"); /* number 0 */
    return trace;
}

int lw_trace_close(lw_trace *trace)
{
    if (!trace || trace->pid != forks_pid())
        return LW_OK;
    int result = write_trace(trace) < 0 ? LW_ESYSTEM : LW_OK;
    release(trace);
    return result;
}
