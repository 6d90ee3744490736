#include "libworker/trace/trace.h"

#include <string.h>

#include "proto/base/forks.h"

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
