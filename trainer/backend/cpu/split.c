#include "trainer/backend/cpu/split.h"

#define SUM_FLOATS 4096

size_t even_size(size_t total, size_t most, size_t unit, int threads)
{
    size_t ranges = round_up(divide_up(total, most), (size_t)threads);
    return round_up(divide_up(total, ranges), unit);
}

static size_t weight_count(const struct op *op)
{
    return (size_t)op->out.c * (size_t)op->in.c * (size_t)(op->window.h * op->window.w);
}

static size_t rectangles(const struct split *split)
{
    return divide_up(split->rows, split->block_rows) *
           divide_up(split->columns, split->block_columns);
}

struct split split_gradient(const struct cpu_op *self, size_t rows, size_t columns, size_t items,
                            size_t most)
{
    struct split split = {
        rows, columns, items, even_size(rows, most, 16, 1), even_size(columns, most, 16, 1), 1,
    };
    /* The fewest parts that keep the threads busy for seven eighths of the time. */
    size_t threads = (size_t)self->threads;
    for (size_t tasks = rectangles(&split);
         split.parts < items && 8 * tasks < 7 * round_up(tasks, threads); split.parts++)
        tasks += rectangles(&split);
    return split;
}

size_t split_shared_floats(const struct op *op, const struct split *split)
{
    return (split->parts - 1) * weight_count(op);
}

struct split_task split_task(const struct job *job, size_t index)
{
    const struct split *split = job->context;
    size_t across = divide_up(split->columns, split->block_columns);
    size_t rectangle = index % rectangles(split);
    size_t part = index / rectangles(split);
    size_t begin = part_begin(split->items, split->parts, part);
    return (struct split_task){
        range_at(split->rows, split->block_rows, rectangle / across),
        range_at(split->columns, split->block_columns, rectangle % across),
        {begin, part_begin(split->items, split->parts, part + 1) - begin},
        part == 0 ? job->buffers->d_weight : job->shared + (part - 1) * weight_count(job->op),
    };
}

VECTORISED static void add_parts(const struct job *job, size_t index, UNUSED float *scratch)
{
    const struct split *split = job->context;
    size_t count = weight_count(job->op);
    struct range range = range_at(count, SUM_FLOATS, index);
    float *sum = job->buffers->d_weight + range.begin;
    for (size_t part = 1; part < split->parts; part++) {
        const float *addend = job->shared + (part - 1) * count + range.begin;
#pragma omp simd
        for (size_t i = 0; i < range.count; i++)
            sum[i] += addend[i];
    }
}

void split_run(const struct job *job, const struct split *split, job_task *task)
{
    job_run(job, rectangles(split) * split->parts, task, split);
    if (split->parts > 1)
        job_run(job, divide_up(weight_count(job->op), SUM_FLOATS), add_parts, split);
}
