/* replicated: an all-reduce among the devices of one host, after which each runs the optimizer on
 * its own values. They all get the same bits of the mean, so their values never drift apart. */
#include "trainer/update/collective.h"
#include "trainer/update/resident.h"

static void collect(struct update *update, struct place range)
{
    for (int i = 0; i < update->count; i++)
        collective_reduce(update, i, range_slice(range, i, update->count));
    for (int i = 0; i < update->count; i++)
        collective_share(update, i, range_slice(range, i, update->count), CARGO_GRADIENTS);
    for (int i = 0; i < update->count; i++)
        resident_apply(update, i, range);
}

const struct update_method replicated_method = {
    .collect = collect,
    .state_everywhere = true,
};
