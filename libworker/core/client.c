#include "libworker/core/client.h"

#include "libworker/core/client_state.h"
#include "libworker/core/results.h"
#include "libworker/core/row_calls.h"

/* ---- Making and freeing */

/* Zeros, which release() frees. */
static void *make_array(struct client *client, size_t count, size_t size)
{
    return client->arrays[client->array_count++] = calloc(count + 1, size);
}

#define MAKE_ARRAY(field, count) (client->field = make_array(client, count, sizeof *client->field))

static bool make_arrays(struct client *client, const struct layout *layout)
{
    return MAKE_ARRAY(chunks.states, layout->chunk_count) &&
           MAKE_ARRAY(chunks.missing_by_variable, layout->variable_count) &&
           MAKE_ARRAY(exchange.pushes, layout->variable_count) &&
           MAKE_ARRAY(steps.pushed_serials, layout->variable_count) &&
           MAKE_ARRAY(transfers.by_variable, layout->variable_count);
}

static void free_shards(struct client *client)
{
    for (uint32_t i = 0; i < client->controls.shards.count; i++)
        view_free(&client->joining.views[i]);
    shard_set_free(&client->controls.shards);
    client->controls.shards = (struct shard_set){0};
    free(client->controls.listed);
    free(client->seeds.cursors);
    free(client->joining.views);
    layout_free(&client->dealt);
}

/* Only where the chunks lie depends on the count, so the arenas stay as they are. */
static bool resize(struct controls *controls, uint32_t count)
{
    struct client *client = CONTAINER_OF(controls, struct client, controls);
    struct layout dealt = {0};
    struct error ignored;
    struct control *listed = calloc(count, sizeof *listed);
    void *cursors = calloc(count, sizeof *client->seeds.cursors);
    struct view *views = calloc(count, sizeof *views);
    bool given = count == client->given->shard_count;
    if (!listed || !cursors || !views ||
        (!given && layout_init(&dealt, client->config.spec, count, &ignored) < 0)) {
        free(listed);
        free(cursors);
        free(views);
        return false;
    }
    free_shards(client);
    controls->listed = listed;
    client->seeds.cursors = cursors;
    client->joining.views = views;
    client->dealt = dealt;
    client->config.layout = given ? client->given : &client->dealt;
    return true;
}

/* Gives each part the ones below it that it uses. A new kind of traffic gets a row in `links`. */
static void connect_parts(struct client *client, uint64_t now_ms)
{
    const struct client_config *config = &client->config;
    struct membership *member = &client->member;
    struct controls *controls = &client->controls;
    struct links *links = &client->links;
    struct requests *requests = &client->requests;
    struct chunks *chunks = &client->chunks;
    struct exchange *exchange = &client->exchange;
    struct calls *calls = &client->calls;
    struct holding *holding = &client->holding;
    struct uploader *uploader = &client->uploader;
    struct steps *steps = &client->steps;
    struct joining *joining = &client->joining;
    *member = (struct membership){.config = config};
    *controls = (struct controls){config, member, &client->routing, events_hooks(&client->events),
                                  .resize = resize};
    client->routing = (struct routing){.config = config};
    *links = (struct links){config, controls,
                            .carried = {{&row_frames_traffic, &client->row_frames},
                                        {&exchange_traffic, exchange},
                                        {&transfers_traffic, &client->transfers},
                                        {&pieces_traffic, &client->pieces}},
                            .spares.controls = controls};
    *requests = (struct requests){config, controls, .causes = &client->causes};
    *chunks = (struct chunks){config, .links = links};
    *exchange = (struct exchange){config, member, &client->causes, requests, chunks, .serial = 1};
    client->errands = (struct errands){config, requests, exchange, .links = links};
    client->row_frames = (struct row_frames){config, .errands = &client->errands};
    client->comms = (struct comms){.config = config};
    *calls = (struct calls){config, member, links, requests, .comms = &client->comms};
    calls_init(calls);
    client->pieces = (struct pieces){config, .calls = calls};
    client->seeds = (struct seeds){.config = config};
    *holding = (struct holding){config, member, requests, calls, .seeds = &client->seeds};
    *uploader = (struct uploader){.controls = controls};
    *steps = (struct steps){config,   member, requests, chunks,
                            exchange, calls,  holding,  .errands = &client->errands};
    client->transfers = (struct transfers){config, requests, chunks, .steps = steps};
    *joining = (struct joining){config,         member,   controls,
                                links,          requests, exchange,
                                &client->seeds, holding,  .random = config->seed};
    client->leaving =
        (struct leaving){config, member, controls, requests, uploader, .steps = steps};
    client->mending = (struct mending){controls, links, requests, &client->leaving};
    client->waits = (struct waits){config, chunks, &client->transfers, .joining = joining};
    client->events =
        (struct events){member,           controls,         links,          requests, calls,
                        &client->pieces,  holding,          uploader,       steps,    joining,
                        &client->leaving, &client->mending, &client->waits, now_ms,   now_ms};
    for (size_t i = 0; i < config->spec->n_variables; i++)
        steps->pushable += config->spec->variables[i]->kind < VARIABLE_FROZEN;
}

static void release(struct client *client)
{
    free_shards(client);
    routing_free(&client->routing);
    stored_parts_free(&client->holding.fetched);
    calls_free(&client->calls);
    comms_free(&client->comms);
    while (client->array_count > 0)
        free(client->arrays[--client->array_count]);
    free(client);
}

struct client *client_create(const struct client_config *config, uint64_t now_ms)
{
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    client->config = *config;
    client->given = config->layout;
    client->config.address_count = config->layout->shard_count;
    connect_parts(client, now_ms);
    if (comms_init(&client->comms) && make_arrays(client, config->layout) &&
        controls_init(&client->controls))
        return client;
    release(client);
    return NULL;
}

void client_destroy(struct client *client)
{
    events_hang_up(&client->events);
    release(client);
}

uint64_t client_poll(struct client *client, uint64_t now_ms)
{
    return events_poll(&client->events, now_ms);
}

/* ---- The training loop's calls */

/* Every call that may wait ends here, so that a long wait can be explained. */
static int conclude(struct client *client, int result, int64_t variable, struct error *error)
{
    if (client->member.failure) {
        *error = client->member.error;
        return client->member.failure;
    }
    if (result == CLIENT_WAIT)
        waits_begin(&client->waits, variable, client->events.now_ms);
    else if (result != LW_EORDER && result != LW_EINVAL)
        waits_end(&client->waits, variable);
    return result;
}

int client_join(struct client *client, struct error *error)
{
    return conclude(client, steps_join(&client->steps, error), -1, error);
}

int client_next_step(struct client *client, lw_token *token, struct error *error)
{
    return conclude(client, steps_next(&client->steps, token, error), -1, error);
}

int client_pull(struct client *client, uint32_t variable, struct error *error)
{
    return conclude(client, steps_pull(&client->steps, variable, error), variable, error);
}

int client_begin_push(struct client *client, uint32_t variable, struct error *error)
{
    return conclude(client, steps_begin_push(&client->steps, variable, error), variable, error);
}

void client_end_push(struct client *client, uint32_t variable, bool finite)
{
    steps_end_push(&client->steps, variable, finite);
}

int client_set_samples(struct client *client, uint64_t samples, struct error *error)
{
    return steps_set_samples(&client->steps, samples, error);
}

int client_drop_step(struct client *client, struct error *error)
{
    return steps_drop(&client->steps, error);
}

int client_await_transfer(struct client *client, uint32_t variable, bool put,
                          struct transfer **ended, struct error *error)
{
    int result = transfers_await(&client->transfers, variable, put, ended, error);
    return conclude(client, result, variable, error);
}

void client_begin_transfer(struct client *client, struct transfer *transfer)
{
    transfers_begin(&client->transfers, transfer);
}

int client_leave(struct client *client, enum farewell farewell, struct error *error)
{
    int result = steps_leave(&client->steps, farewell, error);
    if (result == CLIENT_WAIT && client->leaving.parting == PARTING_ASKED &&
        farewell != FAREWELL_HURRY)
        result = LW_STORE;
    result = conclude(client, result, -1, error);
    return result == LW_OK && farewell == FAREWELL_FINISH
               ? results_judge(&client->leaving, &client->unstored, error)
               : result;
}

/* ---- Tables */

int client_allow_rows(struct client *client, enum errand_kind *kind, struct error *error)
{
    return conclude(client, row_calls_allow(&client->steps, kind, error),
                    steps_anchor(&client->steps), error);
}

const struct routes *client_routes(const struct client *client)
{
    return &client->errands.routes;
}

struct errand *client_find_errand(struct client *client, uint32_t table, const int64_t *keys,
                                  uint32_t count, bool sets)
{
    return errands_find(&client->errands, table, keys, count, sets);
}

int client_make_errand(struct client *client, enum errand_kind kind, struct row_set *set,
                       struct errand **errand, struct error *error)
{
    return row_calls_make(&client->steps, kind, set, errand, error);
}

int client_begin_errand(struct client *client, struct errand *errand, bool finite,
                        struct error *error)
{
    return row_calls_begin(&client->steps, errand, finite, error);
}

int client_await_errand(struct client *client, const struct errand *errand, enum errand_kind kind,
                        struct error *error)
{
    int64_t variable = (int64_t)client->config.spec->n_variables + errand->set->table;
    return conclude(client, row_calls_await(&client->steps, errand, kind, error), variable, error);
}

/* ---- Collectives, and a state that the workers hold */

int client_add_comm(struct client *client, const int *ranks, int count, int64_t tag,
                    struct error *error)
{
    return comms_add(&client->comms, ranks, count, tag, error);
}

int64_t client_begin_call(struct client *client, const struct order *order, struct seat *seat,
                          struct error *error)
{
    if (client->member.failure)
        return conclude(client, LW_OK, -1, error);
    int result = steps_allow_call(&client->steps, error);
    if (result == LW_OK)
        result = comms_check(&client->comms, order, seat, error);
    return result < 0 ? result : calls_begin(&client->calls, order, error);
}

/* A call that has ended well did so whatever has failed since. */
int client_await_call(struct client *client, int64_t id, bool joiner, struct error *error)
{
    int result = calls_result(&client->calls, id, true, error);
    if (joiner)
        calls_note_blocking(&client->calls, id);
    if (result != LW_OK)
        return conclude(client, result, -1, error);
    waits_end(&client->waits, -1);
    return LW_OK;
}

int client_test_call(struct client *client, int64_t id, struct error *error)
{
    int result = calls_result(&client->calls, id, false, error);
    return result == LW_EINVAL ? result : result != CLIENT_WAIT;
}

int client_await_upload(struct client *client, struct error *error)
{
    const struct holding *holding = &client->holding;
    bool leaves = client->steps.caller == CALLER_LEAVING;
    if (!spec_is_held(client->config.spec))
        return error_set(error,
                         "the shards have this job's variables; lw_store is for LW_HELD ones");
    if (!leaves && (holding->needs_state || holding->restores)) {
        error_format(error,
                     "this worker does not hold the job's state yet; lw_store comes after lw_hold");
        return LW_EORDER;
    }
    return conclude(client, client->uploader.current ? CLIENT_WAIT : LW_OK, -1, error);
}

void client_begin_upload(struct client *client, struct upload *upload)
{
    leaving_begin_upload(&client->leaving, upload);
}

int64_t client_load(struct client *client, int64_t variable, void *to, struct error *error)
{
    return holding_load(&client->holding, variable, to, error);
}

int client_hold(struct client *client, struct error *error)
{
    return holding_take(&client->holding, error);
}

/* ---- Its questions */

bool client_is_ready(const struct client *client, uint32_t variable)
{
    return client->chunks.missing_by_variable[variable] == 0 &&
           !steps_is_pushed(&client->steps, variable) && client->steps.caller != CALLER_BETWEEN;
}

bool client_is_stale(const struct client *client)
{
    return client->steps.stale || (client->calls.spoilt && !client->steps.done);
}

void client_stats(const struct client *client, lw_stats *stats)
{
    *stats = client->member.stats;
    stats->shards = (int)client->controls.shards.count;
    stats->roster_changes = (int64_t)max_u64(client->controls.rosters, 1) - 1;
    stats->late_steps = (int64_t)client->exchange.late_steps;
    stats->rejected_steps = (int64_t)client->steps.broken_steps;
    stats->unstored = client->unstored;
}

void client_take_waits(struct client *client, lw_waits *waits)
{
    causes_take(&client->causes, waits);
    waits->round_trip_ns = 1000 * (int64_t)client->links.round_trip_us;
    waits->connections = (int)client->links.with_payloads;
}

bool client_wants_own_time(const struct client *client, bool ending)
{
    const struct steps *steps = &client->steps;
    return steps->caller == CALLER_IN_STEP &&
           client->causes.own_serial != client->exchange.serial &&
           (ending || (steps->pushable > 0 && steps->pushed == steps->pushable));
}

void client_note_own_time(struct client *client, uint64_t clock_ns)
{
    causes_note_own_time(&client->causes, client->exchange.serial, clock_ns);
}

void client_kept(const struct client *client, struct error *text)
{
    results_describe_kept(&client->leaving, text);
}
