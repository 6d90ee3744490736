/* A worker's data connections, one for each lane of each shard: gradients out, values in. */
#include <string.h>

#include "libworker/core/client_state.h"
#include "proto/base/bf16.h"

/* A frame about mapped chunks has no payload. It names at most this much, so that the shard answers
 * for the first while it works on the rest. */
#define MAPPED_FRAME_BYTES (2 * MIB)

static const struct channel_handler link_handler;

/* ---- Asking */

static bool will_do(struct client *client, uint32_t number)
{
    const struct chunk_state *state = &client->chunks[number];
    return state->round == client->member.round &&
           (client->config.spec->async || state->version >= client_stage(client)->step);
}

void links_miss(struct client *client, uint32_t number)
{
    struct chunk_state *state = &client->chunks[number];
    state->round = client->member.round;
    client->variables[client->layout->chunks[number].variable].missing += !state->missing;
    client->member.missing += !state->missing;
    state->missing = true;
}

static void enqueue(struct client *client, uint32_t number, bool push)
{
    struct chunk_state *state = &client->chunks[number];
    struct link *link = &client->member.links[state->link];
    bitset_add(push ? &link->pushes[client->stage % 2] : &link->pulls, state->index);
    link->has_news = client->config.host->needs_poll = true;
    links_miss(client, number);
}

void links_push(struct client *client, uint32_t variable)
{
    const struct extent *extent = &client->layout->variables[variable];
    for (uint32_t i = 0; i < extent->chunk_count; i++)
        enqueue(client, extent->first_chunk + i, true);
}

void links_pull_old(struct client *client, bool frozen_too)
{
    for (uint32_t i = 0; i < client->layout->chunk_count; i++) {
        if (!client->chunks[i].missing && !will_do(client, i) &&
            (frozen_too || client->layout->chunks[i].kind != VARIABLE_FROZEN))
            enqueue(client, i, false);
    }
}

void links_pull_frozen(struct client *client)
{
    for (uint32_t i = 0; i < client->layout->chunk_count; i++) {
        if (!client->chunks[i].missing && client->layout->chunks[i].kind == VARIABLE_FROZEN)
            enqueue(client, i, false);
    }
}

void links_pull_unpushed(struct client *client)
{
    for (uint32_t i = 0; i < client->layout->chunk_count; i++) {
        const struct chunk *chunk = &client->layout->chunks[i];
        if (chunk->kind != VARIABLE_FROZEN &&
            client->variables[chunk->variable].sent_stage + 1 != client->stage)
            enqueue(client, i, false);
    }
}

void links_wake(struct client *client)
{
    for (uint32_t i = 0; i < client->member.link_count; i++) {
        struct link *link = &client->member.links[i];
        if (link->has_news && link->channel)
            channel_wake(link->channel);
        link->has_news = false;
    }
}

/* ---- Work out */

static void add_gradient(struct link *link, const struct chunk *chunk, size_t size)
{
    const float *gradient = link->client->config.gradients + chunk->offset;
    if (link->client->config.spec->wire && chunk_narrows(chunk)) {
        uint16_t *narrowed = (uint16_t *)(link->narrowed + link->gather.size);
        narrowed[size / 2 - 1] = 0; /* the padding of an odd count */
        bf16_narrow(narrowed, gradient, chunk->count);
        gather_add(&link->gather, narrowed, size);
    } else {
        gather_add(&link->gather, gradient, size);
    }
}

static uint32_t grant_lowest(struct link *link, struct bitset *set)
{
    uint32_t index = bitset_pop(set);
    link->client->chunks[link->chunks[index]].granted = true;
    return index;
}

static void take_pushes(struct link *link, struct bitset *set, Pb__Work *work)
{
    const struct client *client = link->client;
    size_t room = link->mapped ? MAPPED_FRAME_BYTES : client->layout->frame_bytes;
    while (set->count > 0 && work->n_pushes + work->n_pulls < MAX_FRAME_CHUNKS) {
        const struct chunk *chunk = link_chunk(link, bitset_lowest(set));
        size_t size = chunk_wire_bytes(chunk, client->config.spec->wire);
        if (size > room)
            break;
        room -= size;
        work->pushes[work->n_pushes++] = grant_lowest(link, set);
        work->rates[work->n_rates++] = client->variables[chunk->variable].rate;
        if (!link->mapped)
            add_gradient(link, chunk, size);
    }
}

/* A frame of a later step abstains from the earlier, so that one's gradients all go first. Within a
 * step the lowest chunks go first, since forward needs them first. */
static void send_work(void *owner)
{
    struct link *link = owner;
    struct client *client = link->client;
    if (!link->linked)
        return;
    transfers_drained(link);
    spans_end(client, &link->push_span);
    bool older = link->pushes[(client->stage + 1) % 2].count > 0;
    size_t parity = (client->stage + older) % 2;
    uint32_t pushes[MAX_FRAME_CHUNKS], pulls[MAX_FRAME_CHUNKS];
    double rates[MAX_FRAME_CHUNKS];
    Pb__Work work = PB__WORK__INIT;
    work.pushes = pushes;
    work.rates = rates;
    work.pulls = pulls;
    link->gather.count = link->gather.size = 0;
    while (!older && link->pulls.count > 0 && work.n_pulls < MAX_FRAME_CHUNKS)
        pulls[work.n_pulls++] = grant_lowest(link, &link->pulls);
    take_pushes(link, &link->pushes[parity], &work);
    if (work.n_pushes + work.n_pulls == 0) {
        transfers_send(link);
        return;
    }
    const struct stage *stage = &client->member.stages[parity];
    work.step = stage->step;
    work.horizon = stage->horizon;
    work.position = stage->position;
    work.samples = stage->samples;
    work.roster = client->shards.roster_version;
    work.barrier = client->shards.barrier_serial;
    work.own_ns = client->own_ns;
    work.exact = client->member.exact;
    spans_begin_frame(link, &link->push_span, SPAN_PUSH, work.step, pushes, work.n_pushes);
    channel_send_gather(link->channel, &work.base, &link->gather);
}

/* ---- Values in */

static bool is_narrow(const struct link *link, const Pb__Values *values, const struct chunk *chunk)
{
    return link->client->config.spec->wire && !values->exact && chunk_narrows(chunk);
}

static bool all_below(const uint32_t *indexes, size_t count, uint32_t limit)
{
    for (size_t i = 0; i < count; i++) {
        if (indexes[i] >= limit)
            return false;
    }
    return true;
}

static int check_values(const struct link *link, const struct frame *frame, struct error *error)
{
    const Pb__Values *values = frame->header;
    if (frame->type != MESSAGE_VALUES || !link->linked)
        return frame_unexpected(frame, error);
    if ((values->horizon | values->position) >= MAX_COUNTER)
        return error_set(error, "it sent values of a step that does not exist");
    if (values->n_versions != values->n_chunks ||
        !all_below(values->chunks, values->n_chunks, link->chunk_count) ||
        !all_below(values->late, values->n_late, link->chunk_count))
        return error_set(error, "it sent a chunk that does not exist");
    size_t size = 0;
    for (size_t i = 0; i < values->n_chunks; i++) {
        const struct chunk *chunk = link_chunk(link, values->chunks[i]);
        if (!link->client->chunks[link->chunks[values->chunks[i]]].granted ||
            (i > 0 && values->chunks[i] <= values->chunks[i - 1]))
            return error_set(error, "it sent a value that was not asked for");
        size += link->mapped ? 0 : chunk_wire_bytes(chunk, is_narrow(link, values, chunk));
    }
    if (size != frame->payload_size || size > link->client->layout->frame_bytes)
        return error_set(error, "it sent %zu bytes for chunks of %zu", frame->payload_size, size);
    return 0;
}

/* From now on the arena may hold these values, even if the rest of the frame never comes. */
static void begin_values(struct link *link, const Pb__Values *values)
{
    steps_note_reach(link->client, values->horizon, values->position);
    bool versioned = values->n_versions > 0 && !link->client->config.spec->async;
    spans_begin_frame(link, &link->pull_span, SPAN_PULL,
                      versioned ? values->versions[0] : UINT64_MAX, values->chunks,
                      values->n_chunks);
}

/* Values that need no widening are received in place. */
static void *route_values(void *owner, const struct frame *frame, struct error *error)
{
    struct link *link = owner;
    const struct client *client = link->client;
    const Pb__Values *values = frame->header;
    if (frame->type == MESSAGE_GOT)
        return transfers_route(link, frame, error);
    if (check_values(link, frame, error) < 0)
        return NULL;
    begin_values(link, values);
    if (client->config.spec->wire && !values->exact)
        return link->received;
    link->scatter.count = link->scatter.size = 0;
    for (size_t i = 0; i < values->n_chunks; i++) {
        const struct chunk *chunk = link_chunk(link, values->chunks[i]);
        gather_add(&link->scatter, client->config.values + chunk->offset,
                   chunk->count * sizeof(float));
    }
    return channel_scatter(link->channel, &link->scatter);
}

static void unpack_values(struct link *link, const Pb__Values *values)
{
    const uint8_t *from = link->received;
    for (size_t i = 0; i < values->n_chunks; i++) {
        const struct chunk *chunk = link_chunk(link, values->chunks[i]);
        float *to = link->client->config.values + chunk->offset;
        bool narrow = is_narrow(link, values, chunk);
        if (narrow)
            bf16_widen(to, (const uint16_t *)from, chunk->count);
        else
            memcpy(to, from, chunk->count * sizeof(float));
        from += chunk_wire_bytes(chunk, narrow);
    }
}

static void arrive(struct client *client, uint32_t number, uint64_t version)
{
    struct chunk_state *state = &client->chunks[number];
    state->granted = false;
    state->version = version;
    if (!will_do(client, number)) {
        enqueue(client, number, false);
        return;
    }
    uint32_t variable = client->layout->chunks[number].variable;
    state->missing = false;
    client->member.missing--;
    if (--client->variables[variable].missing == 0 &&
        (client->wait.variable < 0 || client->wait.variable == variable || client->wait.several))
        client->config.host->progressed = true;
}

static int receive_link(void *owner, const struct frame *frame, struct error *error)
{
    struct link *link = owner;
    if (frame->type == MESSAGE_LINKED && !link->linked) {
        link->linked = true;
        link->mapped = link->local && ((const Pb__Linked *)frame->header)->mapped;
        return 0;
    }
    if (frame->type == MESSAGE_HEARTBEAT && link->linked)
        return 0;
    if (frame->type == MESSAGE_GOT)
        return transfers_receive(link, frame, error);
    if (frame->payload_size == 0 && check_values(link, frame, error) < 0)
        return -1;
    const Pb__Values *values = frame->header;
    if (frame->payload_size == 0)
        begin_values(link, values);
    if (frame->payload == link->received)
        unpack_values(link, values);
    spans_end(link->client, &link->pull_span);
    causes_note(link->client, &link->delays, values->delays);
    if (values->n_late > 0) {
        uint32_t variable = link_chunk(link, values->late[0])->variable;
        steps_note_late(link->client, link->client->variables[variable].pushed_step);
    }
    for (size_t i = 0; i < values->n_chunks; i++)
        arrive(link->client, link->chunks[values->chunks[i]], values->versions[i]);
    return 0;
}

/* ---- Connecting */

static void open_link(void *owner)
{
    struct link *link = owner;
    Pb__Link message = PB__LINK__INIT;
    message.stamp = link->client->member.stamp;
    message.worker = link->client->member.worker;
    message.lane = link->lane;
    channel_send(link->channel, &message.base);
}

/* Over TCP it dials the very address that answered, since a name may have several. */
static bool dial_link(struct link *link)
{
    struct client *client = link->client;
    const struct remote *remote = &link->control->remote;
    struct address address;
    struct error error;
    link->local =
        link->local && address_parse(&address, remote->local_address, &error) == 0 && address.local;
    if (!link->local && address_parse(&address, remote->channel->peer, &error) < 0)
        address = remote->address;
    link->channel = client->config.host->dial(client->config.host, &address, link->local);
    if (link->channel)
        channel_start(link->channel, SIDE_CLIENT, client->config.secret, &link_handler, link);
    return link->channel != NULL;
}

static void lose_link(void *owner, enum loss loss UNUSED, const char *reason)
{
    struct link *link = owner;
    link->channel = NULL;
    if (link->local && !link->linked) {
        log_debug(link->client->log, "no shared memory with %s (%s); using TCP",
                  link->control->remote.address.text, reason);
        link->local = false;
        if (!dial_link(link))
            client_fail(link->client, LW_ENOMEM, "out of memory");
    } else if (link->client->phase != PHASE_LEAVING) {
        client_start_over(link->client, link->control, reason);
    }
}

static const struct channel_handler link_handler = {
    .opened = open_link,
    .route = route_values,
    .receive = receive_link,
    .drained = send_work,
    .lost = lose_link,
};

void links_tick(struct client *client, uint64_t awake_ms)
{
    for (uint32_t i = 0; i < client->member.link_count; i++) {
        struct link *link = &client->member.links[i];
        if (!link->channel || !link->linked)
            continue;
        uint64_t limit_ms = data_timeout_ms(link->control->remote.timeout_ms);
        bool excused = link->channel->heard || link->control->busy;
        link->silent_ms = excused ? 0 : link->silent_ms + awake_ms;
        link->channel->heard = false;
        if (link->silent_ms >= limit_ms) {
            struct error reason;
            error_format(&reason, "a data connection was silent for %g s", (double)limit_ms / 1000);
            channel_lose(link->channel, LOSS_BROKEN, reason.text);
        } else if (channel_is_drained(link->channel)) {
            channel_send(link->channel, &((Pb__Heartbeat)PB__HEARTBEAT__INIT).base);
        }
    }
}

/* NULL when out of memory. */
static struct link *prepare_link(struct client *client, struct control *control, uint32_t lane)
{
    const struct layout *layout = client->layout;
    uint32_t number = client->member.link_count++, shard = control->remote.index;
    struct link *link = &client->member.links[number];
    *link = (struct link){
        .client = client, .control = control, .lane = lane, .local = !client->config.tcp_only};
    link->chunks = calloc(layout->shares[shard].chunk_count + 1, sizeof *link->chunks);
    link->received = malloc(client->config.spec->wire ? layout->frame_bytes : 1);
    link->narrowed = malloc(client->config.spec->wire ? layout->frame_bytes : 1);
    if (!link->chunks || !link->received || !link->narrowed)
        return NULL;
    link->chunk_count = layout_lane(layout, shard, lane, control->remote.lanes, link->chunks);
    for (uint32_t i = 0; i < link->chunk_count; i++)
        client->chunks[link->chunks[i]] = (struct chunk_state){.link = number, .index = i};
    bool made = bitset_init(&link->pushes[0], link->chunk_count) &&
                bitset_init(&link->pushes[1], link->chunk_count) &&
                bitset_init(&link->pulls, link->chunk_count) &&
                bitset_init(&link->transfers, link->chunk_count);
    return made ? link : NULL;
}

void links_open(struct client *client)
{
    struct membership *member = &client->member;
    member->loaded_step = client->plan.point.step;
    *reach_of(client->config.values, client->layout->arena_bytes) = (struct reach){0, 0};
    size_t count = 1;
    for (uint32_t i = 0; i < client->shards.count; i++)
        count += client->controls[i].remote.lanes;
    member->links = calloc(count, sizeof *member->links);
    for (uint32_t i = 0; i < client->shards.count; i++) {
        for (uint32_t lane = 0; lane < client->controls[i].remote.lanes; lane++) {
            struct link *link =
                member->links ? prepare_link(client, &client->controls[i], lane) : NULL;
            if (!link || !dial_link(link)) {
                client_fail(client, LW_ENOMEM, "out of memory");
                return;
            }
        }
    }
}

void links_close(struct client *client)
{
    for (uint32_t i = 0; i < client->member.link_count; i++) {
        struct link *link = &client->member.links[i];
        if (link->channel)
            channel_close(link->channel);
        bitset_free(&link->pushes[0]);
        bitset_free(&link->pushes[1]);
        bitset_free(&link->pulls);
        bitset_free(&link->transfers);
        free(link->chunks);
        free(link->received);
        free(link->narrowed);
    }
    free(client->member.links);
}
