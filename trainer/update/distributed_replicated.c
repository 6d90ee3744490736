/* distributed_replicated: each device sums, pushes and pulls one slice of every range, and the
 * devices share the slices. Each byte crosses between host and devices once in each direction. */
#include "trainer/update/collective.h"

static void deliver(struct update *update, struct place range)
{
    for (int i = 0; i < update->count; i++)
        collective_upload(update, i, range_slice(range, i, update->count));
    for (int i = 0; i < update->count; i++)
        collective_share(update, i, range_slice(range, i, update->count), CARGO_DELIVERED_VALUES);
}

const struct update_method distributed_replicated_method = {
    .deliver = deliver,
    .collect = collective_land_mean,
};
