/* A training loop's reads and writes of optimizer state. What it sets is what the chunks began the
 * job with, so the model needs no news of it: a Put that overwrote an update would show there. */
#include "libworker/core/client_state.h"
#include "tests/sim/model.h"

static bool may_put(const struct client *client, const struct chore *chore)
{
    const struct extent *extent = &focus->layout->variables[chore->variable];
    bool may =
        !client->config.observer && client->requests.token.step < steps_opening(&client->steps);
    for (uint32_t i = 0; may && !world.unchecked && i < extent->chunk_count; i++) {
        const struct version *basis = chore->bases[extent->first_chunk + i];
        may = basis && basis->updates == 0 && basis->epoch == chore->turn->epoch;
    }
    return may && !client_is_stale(client);
}

bool chore_choose(struct chore *chore, const struct client *client)
{
    if (!one_in(world.chore_odds))
        return false;
    chore->put = !client->steps.done && may_put(client, chore);
    return chore->put || (focus->spec.variables[chore->variable]->kind == VARIABLE_TRAINED &&
                          (!client->steps.done || client->config.keeps_state));
}

/* Where the chunk lies in an array of its variable. */
static uint64_t start_of(const struct chunk *chunk)
{
    return chunk->offset - focus->layout->variables[chunk->variable].offset;
}

static struct transfer *make_transfer(const struct chore *chore)
{
    const struct extent *extent = &focus->layout->variables[chore->variable];
    bool trained = focus->spec.variables[chore->variable]->kind == VARIABLE_TRAINED;
    struct transfer *transfer = transfer_create(&(struct transfer){
        .variable = chore->variable,
        .put = chore->put,
        .has_value = chore->put,
        .has_state = trained,
        .elements = extent->count,
        .array_count = chore->put + spec_updater(&focus->spec, chore->variable).arrays,
    });
    if (!transfer)
        sim_fail("out of memory");
    memset(transfer->arrays, 0, transfer->array_count * extent->count * sizeof(float));
    for (uint32_t i = 0; chore->put && !world.unchecked && i < extent->chunk_count; i++) {
        const struct chunk *chunk = &focus->layout->chunks[extent->first_chunk + i];
        for (unsigned a = 0; a < transfer->array_count; a++)
            memcpy(transfer_array(transfer, a) + start_of(chunk),
                   chore->bases[extent->first_chunk + i]->arrays[a], chunk->count * sizeof(float));
    }
    return transfer;
}

static bool has_state_of(struct transfer *got, uint32_t number, const struct version *version)
{
    const struct chunk *chunk = &focus->layout->chunks[number];
    bool same = version->updates <= got->updates;
    for (unsigned i = 0; same && i < got->array_count; i++)
        same = memcmp(transfer_array(got, i) + start_of(chunk), version->arrays[i + 1],
                      chunk->count * sizeof(float)) == 0;
    return same;
}

static void check_got(const struct chore *chore, struct transfer *got, bool exact)
{
    const struct extent *extent = &focus->layout->variables[chore->variable];
    uint64_t updates = 0;
    for (uint32_t i = extent->first_chunk; i < extent->first_chunk + extent->chunk_count; i++) {
        const struct version *version =
            exact ? chore->bases[i] : chore->turn->epoch->chunks[i].newest;
        while (!exact && version && !has_state_of(got, i, version))
            version = version->parent;
        if (!version || !has_state_of(got, i, version))
            sim_fail("worker %u reads wrong or torn state of chunk %u", chore->turn->worker, i);
        updates = max_u64(updates, version->updates);
    }
    require(!exact || updates == got->updates, "worker %u reads a wrong count of updates",
            chore->turn->worker);
}

int chore_run(const struct chore *chore, struct client *client, struct error *error)
{
    struct transfer *ended = NULL;
    int result = LW_OK;
    while ((result = client_await_transfer(client, chore->variable, chore->put, &ended, error)) ==
               LW_OK &&
           !ended)
        client_begin_transfer(client, make_transfer(chore));
    require(result != LW_ELOST || focus->harmed || client_is_stale(client) ||
                (world.sets && (client->config.observer || focus->spec.aggregate)),
            "optimizer state is lost without a fault");
    /* A shard that has given this worker up may go on without it, before the worker hears so. */
    bool exact =
        !focus->spec.async && !focus->spec.aggregate && !client->config.observer && !focus->harmed;
    if (ended && !chore->put && !world.unchecked && (exact || !world.sets))
        check_got(chore, ended, exact);
    if (ended)
        sim_cases[chore->put ? CASE_PUT : CASE_GET]++;
    free(ended);
    return result == LW_ELOST ? LW_OK : result;
}
