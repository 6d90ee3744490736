#include "psd/job/budget.h"

#include <inttypes.h>

#include "proto/tensors.h"

#define SPARE_CONNECTIONS 2 /* for psctl, and for a refusal to be heard */

/* Of the process, beside the jobs and their copies. */
#define BASE_BYTES (16 * MIB)
#define CONNECTION_BYTES (3 * MIB / 2)

enum admission budget_admit(struct budget *budget, const uint64_t *held_bytes, double bytes,
                            struct error *refusal)
{
    if (tensors_check_size(bytes, budget->max_bytes, refusal) < 0)
        return ADMITTED_NEVER;
    uint64_t room_bytes = budget->max_bytes - (uint64_t)bytes;
    if (budget->job_bytes - *held_bytes > room_bytes)
        budget->reclaim(budget, held_bytes);
    uint64_t others_bytes = budget->job_bytes - *held_bytes;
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
}

bool budget_fits_copy(const struct budget *budget, uint64_t bytes)
{
    uint64_t buffers = (uint64_t)budget->workers * budget->lane_count * CONNECTION_BYTES;
    return BASE_BYTES + budget->job_bytes + buffers + budget->copy_bytes + bytes <=
           budget->max_bytes;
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
