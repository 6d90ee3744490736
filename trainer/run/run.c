#include "trainer/run/run.h"

void run_trace(const struct run *run, const char *track, const char *name, uint64_t begin_ns)
{
    if (run->trace)
        lw_trace_add(run->trace, track, name, (int64_t)begin_ns, (int64_t)monotonic_ns());
}

void run_fail_later(struct run *run, const struct error *error)
{
    log_error(run->log, "%s", error->text);
    run->failed = true;
}
