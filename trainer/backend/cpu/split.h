/* How our own convolutions share out their work. */
#pragma once

#include "trainer/backend/cpu/kernel.h"

struct range {
    size_t begin, count;
};

/* Range `index` of `total` items in ranges of `size`. It is empty past the end. */
static inline struct range range_at(size_t total, size_t size, size_t index)
{
    size_t begin = min_u64(total, index * size);
    return (struct range){begin, min_u64(size, total - begin)};
}

/* A size of at most `most`, a multiple of `unit`, whose ranges load the threads evenly. */
size_t even_size(size_t total, size_t most, size_t unit, int threads);

/* A row length in floats, at least `width`, whose rows do not crowd into a few sets of a cache. */
static inline size_t spread_stride(size_t width)
{
    size_t stride = round_up(width, 16);
    return stride % 128 == 0 ? stride + 16 : stride;
}

/* A weight gradient is a matrix summed over items. A task sums one rectangle of it over one part of
 * the items. Each part but the first has a whole gradient of its own in job.shared. */
struct split {
    size_t rows, columns, items;
    size_t block_rows, block_columns, parts;
};

struct split_task {
    struct range rows, columns, items; /* none is empty */
    float *d_weight;
};

/* Rectangles are multiples of 16, up to `most` on a side. */
struct split split_gradient(const struct cpu_op *self, size_t rows, size_t columns, size_t items,
                            size_t most);
size_t split_shared_floats(const struct op *op, const struct split *split);

/* Runs the tasks, with the split as job.context, and adds up the parts. */
void split_run(const struct job *job, const struct split *split, job_task *task);
struct split_task split_task(const struct job *job, size_t index);
