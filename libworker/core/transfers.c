#include "libworker/core/transfers.h"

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
static const char *find_misplacement(const struct steps *steps, uint32_t variable, bool put)
{
    bool frozen = steps->config->spec->variables[variable]->kind == VARIABLE_FROZEN;
    if (steps->caller == CALLER_LEAVING)
        return "this worker has left its job";
    if (steps->caller == CALLER_BETWEEN)
        return "lw_next_step has not returned a token yet; call it again first";
    if (put &&
        (steps->caller != CALLER_IN_STEP || steps->requests->token.step >= steps_opening(steps)))
        return "that takes a token of the job's step 0; to start a job anew, use options.restart";
    if (steps_is_pushed(steps, variable))
        return "it was pushed in this step already";
    if (put && frozen && steps->pushed > 0) /* or the next checkpoint might miss it */
        return "it is frozen, so that must come before the step's first push";
    if (steps->done && !steps->config->keeps_state)
        return "the job has ended and the shards let it go; use keep_state before joining";
    return NULL;
}

static const char *describe_loss(const struct steps *steps, bool put)
{
    if (put)
        return "this worker has lost a shard in step 0; start again, with options.restart";
    return steps->done ? "this worker lost the shards at the job's end"
                       : "this worker has lost a shard; try again after lw_next_step";
}

int transfers_await(struct transfers *transfers, uint32_t variable, bool put,
                    struct transfer **ended, struct error *error)
{
    const struct steps *steps = transfers->steps;
    struct transfer *transfer = transfers->by_variable[variable];
    const char *reason = find_misplacement(steps, variable, put);
    *ended = NULL;
    if (reason || steps->member->phase != PHASE_RUNNING) {
        error_format(error, "cannot %s '%s': %s", put ? "set" : "read the optimizer state of",
                     steps->config->spec->variables[variable]->name,
                     reason ? reason : describe_loss(steps, put));
        return reason ? LW_EORDER : LW_ELOST;
    }
    if (transfers->chunks->missing_by_variable[variable] > 0 || (transfer && transfer->pending > 0))
        return CLIENT_WAIT;
    transfers->by_variable[variable] = NULL;
    if (transfer && transfer->put == put && transfer->turn == steps->turn)
        *ended = transfer;
    else
        free(transfer);
    return LW_OK;
}

void transfers_begin(struct transfers *transfers, struct transfer *transfer)
{
    transfers->by_variable[transfer->variable] = transfer;
    transfer->turn = transfers->steps->turn;
    transfer->pending = transfers->config->layout->variables[transfer->variable].chunk_count;
    chunks_enqueue(transfers->chunks, transfer->variable, transfer->put ? CHUNK_PUTS : CHUNK_GETS);
    if (transfer->put)
        requests_note_set(transfers->requests);
}

/* ---- On a link. The arrays are in the payload, whatever the transport. */

static void gather_chunk(const struct transfers *transfers, const struct chunk *chunk,
                         struct payload *payload)
{
    struct transfer *transfer = payload->lender = transfers->by_variable[chunk->variable];
    uint64_t start = chunk->offset - transfers->config->layout->variables[chunk->variable].offset;
    for (unsigned i = 0; i < transfer->array_count; i++)
        gather_add(&payload->gather, transfer_array(transfer, i) + start,
                   chunk->count * sizeof(float));
}

static void count_chunk(void *owner, const struct payload *payload)
{
    struct transfer *transfer = payload->lender;
    if (transfer && --transfer->pending == 0)
        ((struct transfers *)owner)->config->host->progressed = true;
}

static bool send_request(void *owner, const struct link *link, struct payload *payload)
{
    struct transfers *transfers = owner;
    Pb__Put put = PB__PUT__INIT;
    put.chunk = chunks_take(transfers->chunks, link, CHUNK_PUTS);
    if (put.chunk != NO_CHUNK) {
        gather_chunk(transfers, chunks_at(transfers->chunks, link, put.chunk), payload);
        const struct transfer *transfer = payload->lender;
        put.has_value = transfer->has_value;
        put.has_state = transfer->has_state;
        put.updates = transfer->updates;
        channel_send_gather(link->channel, &put.base, &payload->gather);
        return true;
    }
    Pb__Get get = PB__GET__INIT;
    get.chunk = chunks_take(transfers->chunks, link, CHUNK_GETS);
    payload->lender = NULL;
    if (get.chunk != NO_CHUNK)
        channel_send(link->channel, &get.base);
    return get.chunk != NO_CHUNK;
}

static int expect_got(void *owner, const struct link *link, const void *header,
                      struct payload *payload, struct error *error)
{
    const struct transfers *transfers = owner;
    const Pb__Got *got = header;
    const struct chunk_state *state = chunks_state(transfers->chunks, link, got->chunk);
    if (!state || !state->asked_state || got->updates >= MAX_COUNTER)
        return error_set(error, "it sent optimizer state that was not asked for");
    gather_chunk(transfers, chunks_at(transfers->chunks, link, got->chunk), payload);
    return 0;
}

static void receive_got(void *owner, const struct link *link, const void *header,
                        struct payload *payload)
{
    const Pb__Got *got = header;
    struct transfer *transfer = payload->lender;
    chunks_note_got(((struct transfers *)owner)->chunks, link, got->chunk);
    transfer->updates = max_u64(transfer->updates, got->updates);
    count_chunk(owner, payload);
}

/* A Put counts as done when it has left. */
static void rewind_puts(void *owner, const struct link *link)
{
    struct transfers *transfers = owner;
    const struct chunk_state *state = NULL;
    for (uint32_t i = 0; (state = chunks_state(transfers->chunks, link, i)); i++) {
        if (state->granted && state->queue == CHUNK_PUTS)
            transfers->by_variable[chunks_at(transfers->chunks, link, i)->variable]->pending++;
    }
}

static void cancel(void *owner)
{
    struct transfers *transfers = owner;
    for (uint32_t i = 0; i < transfers->config->layout->variable_count; i++) {
        free(transfers->by_variable[i]);
        transfers->by_variable[i] = NULL;
    }
}

const struct link_traffic transfers_traffic = {
    .answer = MESSAGE_GOT,
    .close = cancel,
    .rewind = rewind_puts,
    .send = send_request,
    .sent = count_chunk,
    .expect = expect_got,
    .receive = receive_got,
};
