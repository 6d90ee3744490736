/* parameter_server: one copy of the values counts, on the shards or on the first device, and every
 * device reads it. On the CPU all replicas compute on the arena itself. */
#include "trainer/update/collective.h"
#include "trainer/update/resident.h"

static void deliver(struct update *update, struct place range)
{
    for (int i = 0; i < update->count; i++)
        collective_upload(update, i, range);
}

static void collect(struct update *update, struct place range)
{
    if (update->options.resident) {
        collective_reduce(update, 0, range);
        resident_apply(update, 0, range);
        collective_share(update, 0, range, CARGO_UPDATED_VALUES);
    } else if (update->replicas[0].landing) {
        for (int i = 0; i < update->count; i++)
            collective_download(update, i, range, update->replicas[i].landing);
    } else {
        bool in_arena = update->replicas[0].gradients == update->arena_gradients;
        int owner = in_arena ? 0 : (int)(update->turn++ % (unsigned)update->count);
        collective_reduce(update, owner, range);
        collective_download(update, owner, range, update->arena_gradients);
    }
}

const struct update_method parameter_server_method = {
    .deliver = deliver,
    .collect = collect,
    .reads_arenas = true,
};
