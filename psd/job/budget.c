#include "psd/job/budget.h"

#include <inttypes.h>

#include "proto/tensors.h"

#define SPARE_CONNECTIONS 2 /* for psctl, and for a refusal to be heard */

/* Of the process, beside the jobs and their copies. */
#define BASE_BYTES (16 * MIB)
#define CONNECTION_BYTES (3 * MIB / 2)

static uint64_t less(uint64_t bytes, uint64_t taken)
{
    return bytes - min_u64(bytes, taken);
}

/* What is left for rows and copies. */
static uint64_t free_bytes(const struct budget *budget, uint64_t job_bytes)
{
    uint64_t buffers = (uint64_t)budget->workers * budget->lane_count * CONNECTION_BYTES;
    return less(budget->max_bytes, BASE_BYTES + job_bytes + buffers);
}

/* Rows leave room for a copy of the rest, unless that would take over half of theirs. Without one,
 * training stands still for as long as a checkpoint's rows are written. */
static uint64_t reserved_bytes(const struct budget *budget, uint64_t job_bytes)
{
    return job_bytes <= free_bytes(budget, job_bytes) / 2 ? job_bytes : 0;
}

static uint64_t row_limit(const struct budget *budget, uint64_t job_bytes)
{
    return free_bytes(budget, job_bytes) - reserved_bytes(budget, job_bytes);
}

static void limit_rows(struct budget *budget)
{
    budget->rows.served_limit_bytes = row_limit(budget, budget->job_bytes - budget->yielding_bytes);
    budget->rows.limit_bytes = row_limit(budget, budget->job_bytes);
}

static uint64_t held_by_others(const struct budget *budget, uint64_t held_bytes, uint64_t row_bytes)
{
    if (budget->rows_yield)
        return budget->job_bytes - held_bytes;
    return budget->job_bytes - held_bytes +
           less(budget->rows.used_bytes, budget->rows.cut_bytes + row_bytes);
}

enum admission budget_admit(struct budget *budget, const uint64_t *held_bytes, uint64_t row_bytes,
                            double bytes, struct error *refusal)
{
    if (tensors_check_size(bytes, budget->max_bytes, refusal) < 0)
        return ADMITTED_NEVER;
    uint64_t room_bytes = budget->max_bytes - (uint64_t)bytes;
    if (held_by_others(budget, *held_bytes, row_bytes) > room_bytes)
        budget->reclaim(budget, held_bytes);
    uint64_t others_bytes = held_by_others(budget, *held_bytes, row_bytes);
    if (others_bytes + budget->copy_bytes <= room_bytes)
        return ADMITTED;
    if (others_bytes <= room_bytes) {
        error_format(refusal, "its memory is full until another job has written a checkpoint");
        return ADMITTED_LATER;
    }
    error_format(refusal,
                 "its share of the job needs %.1f MiB, and other jobs hold %.1f of its %.1f MiB; "
                 "stop one of those that 'psctl jobs' lists, or raise psd's --max-memory",
                 bytes / MIB, (double)others_bytes / MIB, (double)budget->max_bytes / MIB);
    return ADMITTED_ALONE;
}

void budget_hold(struct budget *budget, uint64_t *held_bytes, uint64_t bytes)
{
    budget->job_bytes += bytes - *held_bytes;
    *held_bytes = bytes;
    limit_rows(budget);
}

void budget_hold_yielding(struct budget *budget, uint64_t *held_bytes, uint64_t bytes)
{
    budget->yielding_bytes += bytes - *held_bytes;
    budget_hold(budget, held_bytes, bytes);
}

bool budget_is_overdrawn(const struct budget *budget)
{
    const struct row_memory *rows = &budget->rows;
    return !budget->rows_yield && rows->served_bytes > rows->limit_bytes &&
           rows->served_limit_bytes > rows->limit_bytes;
}

bool budget_fits_copy(const struct budget *budget, uint64_t bytes)
{
    uint64_t room_bytes = less(free_bytes(budget, budget->job_bytes), budget->rows.used_bytes);
    return budget->copy_bytes + bytes <=
           max_u64(room_bytes, reserved_bytes(budget, budget->job_bytes));
}

void budget_count_copy(struct budget *budget, int64_t bytes)
{
    budget->copy_bytes += (uint64_t)bytes;
}

void budget_count_connections(struct budget *budget, int change)
{
    budget->connections += (uint32_t)change;
}

void budget_count_seats(struct budget *budget, int change)
{
    budget->seats += (uint32_t)change;
}

void budget_count_workers(struct budget *budget, int change)
{
    budget->workers += (uint32_t)change;
    budget->had_workers |= change > 0;
    limit_rows(budget);
}

uint32_t budget_max_seats(const struct budget *budget)
{
    return (budget->max_connections - SPARE_CONNECTIONS) / (1 + budget->lane_count);
}

void budget_describe_seats(const struct budget *budget, struct error *text)
{
    uint32_t seats = budget_max_seats(budget);
    error_format(text,
                 "psd's limit of %" PRIu64 " open files leaves room for %u worker%s; raise its "
                 "ulimit -n, or lower its --threads",
                 budget->max_descriptors, seats, plural(seats));
}
