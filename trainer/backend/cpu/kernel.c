#include "trainer/backend/cpu/kernel.h"

#include "trainer/backend/cpu/threads.h"

struct bound_task {
    struct job job;
    job_task *task;
};

static void run_task(const void *context, size_t index, int thread)
{
    const struct bound_task *bound = context;
    const struct job *job = &bound->job;
    bound->task(job, index,
                job->scratch ? job->scratch + job->scratch_floats * (size_t)thread : NULL);
}

void job_run(const struct job *job, size_t count, job_task *task, const void *context)
{
    struct bound_task bound = {*job, task};
    bound.job.context = context;
    threads_run(job->self->threads, count, run_task, &bound);
}
