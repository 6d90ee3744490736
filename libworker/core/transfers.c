/* Get, Got and Put: a chunk at a time, on the data connections, behind gradients and values. Each
 * variable has at most one transfer. */
#include "libworker/core/client_state.h"

struct transfer *transfer_create(const struct transfer *shape)
{
    struct transfer *transfer =
        malloc(sizeof *transfer + shape->array_count * shape->elements * sizeof(float));
    if (!transfer)
        return NULL;
    *transfer = *shape;
    transfer->arrays = (float *)(transfer + 1);
    return transfer;
}

/* ---- The training loop's calls */

/* Why the call is out of order, or NULL. */
static const char *find_misplacement(const struct client *client, uint32_t variable, bool put)
{
    bool frozen = client->config.spec->variables[variable]->kind == VARIABLE_FROZEN;
    if (client->caller == CALLER_LEAVING)
        return "this worker has left its job";
    if (client->caller == CALLER_BETWEEN)
        return "lw_next_step has not returned a token yet; call it again first";
    if (put &&
        (client->caller != CALLER_IN_STEP || client->token.step >= client_opening_steps(client)))
        return "that takes a token of the job's step 0; to start a job anew, use options.restart";
    if (steps_is_pushed(client, variable))
        return "it was pushed in this step already";
    if (put && frozen && client->pushed > 0) /* or the next checkpoint might miss it */
        return "it is frozen, so that must come before the step's first push";
    if (client->done && !client->config.keeps_state)
        return "the job has ended and the shards let it go; use keep_state before joining";
    return NULL;
}

static const char *describe_loss(const struct client *client, bool put)
{
    if (put)
        return "this worker has lost a shard in step 0; start again, with options.restart";
    return client->done ? "this worker lost the shards at the job's end"
                        : "this worker has lost a shard; try again after lw_next_step";
}

static int await_transfer(struct client *client, uint32_t variable, bool put, struct error *error)
{
    const struct variable_state *state = &client->variables[variable];
    const char *reason = find_misplacement(client, variable, put);
    if (!reason && client->phase == PHASE_RUNNING)
        return state->missing > 0 || (state->transfer && state->transfer->pending > 0) ? CLIENT_WAIT
                                                                                       : LW_OK;
    error_format(error, "cannot %s '%s': %s", put ? "set" : "read the optimizer state of",
                 client->config.spec->variables[variable]->name,
                 reason ? reason : describe_loss(client, put));
    return reason ? LW_EORDER : LW_ELOST;
}

int client_await_transfer(struct client *client, uint32_t variable, bool put,
                          struct transfer **ended, struct error *error)
{
    int result =
        steps_conclude(client, await_transfer(client, variable, put, error), variable, error);
    struct transfer *transfer = client->variables[variable].transfer;
    *ended = NULL;
    if (result != LW_OK || !transfer)
        return result;
    client->variables[variable].transfer = NULL;
    if (transfer->put == put && transfer->turn == client->turn)
        *ended = transfer;
    else
        free(transfer);
    return LW_OK;
}

void client_begin_transfer(struct client *client, struct transfer *transfer)
{
    const struct extent *extent = &client->layout->variables[transfer->variable];
    client->variables[transfer->variable].transfer = transfer;
    client->member.has_set |= transfer->put;
    transfer->turn = client->turn;
    transfer->pending = extent->chunk_count;
    for (uint32_t number = extent->first_chunk; number - extent->first_chunk < extent->chunk_count;
         number++) {
        const struct chunk_state *state = &client->chunks[number];
        struct link *link = &client->member.links[state->link];
        bitset_add(&link->transfers, state->index);
        link->has_news = client->config.host->needs_poll = true;
        if (transfer->put) /* it is answered with the value */
            links_miss(client, number);
    }
}

void transfers_cancel(struct client *client)
{
    for (uint32_t i = 0; i < client->layout->variable_count; i++) {
        free(client->variables[i].transfer);
        client->variables[i].transfer = NULL;
    }
}

/* ---- On a link */

static struct transfer *transfer_of(const struct link *link, uint32_t index)
{
    return link->client->variables[link_chunk(link, index)->variable].transfer;
}

static void gather_chunk(struct gather *gather, const struct link *link, uint32_t index)
{
    struct transfer *transfer = transfer_of(link, index);
    const struct chunk *chunk = link_chunk(link, index);
    uint64_t start = chunk->offset - link->client->layout->variables[chunk->variable].offset;
    gather->count = gather->size = 0;
    for (unsigned i = 0; i < transfer->array_count; i++)
        gather_add(gather, transfer_array(transfer, i) + start, chunk->count * sizeof(float));
}

static void count_chunk(struct client *client, struct transfer *transfer)
{
    client->config.host->progressed |= --transfer->pending == 0;
}

void transfers_drained(struct link *link)
{
    if (link->lender)
        count_chunk(link->client, link->lender);
    link->lender = NULL;
}

static void send_put(struct link *link, uint32_t index)
{
    struct transfer *transfer = transfer_of(link, index);
    Pb__Put put = PB__PUT__INIT;
    put.chunk = index;
    put.has_value = transfer->has_value;
    put.has_state = transfer->has_state;
    put.updates = transfer->updates;
    link->client->chunks[link->chunks[index]].granted = true;
    link->lender = transfer;
    gather_chunk(&link->gather, link, index);
    channel_send_gather(link->channel, &put.base, &link->gather);
}

void transfers_send(struct link *link)
{
    if (link->transfers.count == 0)
        return;
    uint32_t index = bitset_pop(&link->transfers);
    if (transfer_of(link, index)->put) {
        send_put(link, index);
        return;
    }
    Pb__Get get = PB__GET__INIT;
    get.chunk = index;
    link->client->chunks[link->chunks[index]].asked_state = true;
    channel_send(link->channel, &get.base);
}

static int check_got(struct link *link, const struct frame *frame, struct error *error)
{
    const Pb__Got *got = frame->header;
    if (!link->linked || got->chunk >= link->chunk_count || got->updates >= MAX_COUNTER ||
        !link->client->chunks[link->chunks[got->chunk]].asked_state)
        return error_set(error, "it sent optimizer state that was not asked for");
    gather_chunk(&link->scatter, link, got->chunk);
    if (frame->payload_size != link->scatter.size)
        return error_set(error, "it sent %zu bytes for optimizer state of %zu", frame->payload_size,
                         link->scatter.size);
    return 0;
}

void *transfers_route(struct link *link, const struct frame *frame, struct error *error)
{
    return check_got(link, frame, error) < 0 ? NULL
                                             : channel_scatter(link->channel, &link->scatter);
}

int transfers_receive(struct link *link, const struct frame *frame, struct error *error)
{
    if (frame->payload_size == 0 && check_got(link, frame, error) < 0)
        return -1;
    const Pb__Got *got = frame->header;
    struct transfer *transfer = transfer_of(link, got->chunk);
    link->client->chunks[link->chunks[got->chunk]].asked_state = false;
    transfer->updates = max_u64(transfer->updates, got->updates);
    count_chunk(link->client, transfer);
    return 0;
}
