#include "libworker/trace/trace.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/base/atomic_file.h"
#include "proto/base/forks.h"
#include "proto/pages.h"

#define RING_BYTES (TRACE_SLICES * sizeof(struct slice))

static uint16_t add_name(lw_trace *trace, const char *name, size_t length)
{
    if (trace->name_count == TRACE_NAMES || length >= TRACE_TEXT_BYTES - trace->text_bytes)
        return 0;
    trace->name_starts[trace->name_count] = trace->text_bytes;
    *(char *)mempcpy(trace->text + trace->text_bytes, name, length) = '\0';
    trace->text_bytes += (uint32_t)length + 1;
    return (uint16_t)trace->name_count++;
}

uint16_t trace_name(lw_trace *trace, const char *name)
{
    size_t length = strnlen(name, TRACE_NAME_BYTES - 1);
    uint32_t hash = 2166136261; /* FNV-1a */
    for (size_t i = 0; i < length; i++)
        hash = (hash ^ (uint8_t)name[i]) * 16777619;
    for (;; hash++) {
        uint16_t *entry = &trace->name_table[hash % COUNT_OF(trace->name_table)];
        if (!*entry)
            return *entry = add_name(trace, name, length);
        const char *known = trace_text(trace, *entry);
        if (strncmp(known, name, length) == 0 && !known[length])
            return *entry;
    }
}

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
    static const char overflow[] = "(too many names)";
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
    add_name(trace, overflow, sizeof overflow - 1);
    return trace;
}

int lw_trace_add(lw_trace *trace, const char *track, const char *name, int64_t begin_ns,
                 int64_t end_ns)
{
    if (!trace || trace->pid != forks_pid())
        return LW_OK;
    if (!track || begin_ns < 0 || end_ns < begin_ns || (uint64_t)end_ns >= MAX_COUNTER)
        return LW_EINVAL;
    pthread_mutex_lock(&trace->lock);
    struct slice slice = {begin_ns, end_ns, .step = -1, .track = trace_name(trace, track)};
    if (name) {
        slice.name = trace_name(trace, name);
        trace_keep(trace, slice);
    }
    pthread_mutex_unlock(&trace->lock);
    return LW_OK;
}

int lw_trace_close(lw_trace *trace)
{
    if (!trace || trace->pid != forks_pid())
        return LW_OK;
    int result = trace_write(trace) < 0 ? LW_ESYSTEM : LW_OK;
    release(trace);
    return result;
}
