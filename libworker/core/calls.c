#include "libworker/core/calls.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/int8.h"

/* A stream's window, in full pieces and for each link. Small pieces count as an eighth. */
#define WINDOW_PIECES 6
#define SMALLEST_SHARE 8

/* A smaller sum of floats is rarely a gradient, and takes no longer unrounded. */
#define NARROWED_SHARE 16

/* How long a call is given when only some lanes have said that one of its ranks has gone. */
#define DEPARTURE_PATIENCE_MS 2000

#define ALL_TO_ALL_TAG ((uint64_t)1 << 32)
#define NO_PEER UINT32_MAX

struct stream {
    LIST_ENTRY(stream) link;
    uint64_t id;
    STAILQ_HEAD(, flow) flows; /* that have pieces yet to queue */
    uint64_t window_used;
};

struct flow {
    STAILQ_ENTRY(flow) link;
    struct call *call;
    struct stream *stream;
    Pb__Call what;
    uint32_t peer; /* in the world, if the flow is between two */
    const uint8_t *in;
    uint8_t *out;
    bool gives, takes;
    enum wire_kind wire;
    struct site *site;    /* or NULL */
    uint32_t segments;    /* of `what.count` elements each, whose pieces take turns */
    uint32_t piece_count; /* of elements */
    uint32_t pieces, queued, answered;
};

struct call {
    TAILQ_ENTRY(call) link;
    int64_t id;
    const struct comm *comm;
    uint64_t weight, position;
    int result;
    bool lacked_root;
    uint32_t open_flows, flow_count;
    struct flow flows[];
};

struct departure {
    uint32_t rank, links;
    char text[240];
};

static bool is_ranked(const struct calls *calls)
{
    return calls->config->seat.world != 0;
}

static int out_of_memory(struct error *error)
{
    error_format(error, "out of memory");
    return LW_ENOMEM;
}

void calls_init(struct calls *calls)
{
    calls->donor = -1;
    TAILQ_INIT(&calls->open);
    STAILQ_INIT(&calls->spare);
    sites_init(&calls->sites);
}

/* ---- Pieces */

/* The first piece of a call goes to a lane that its shape has no say in, so that parties who
 * disagree meet there. With int8 that piece is empty, and the others go where they went last time,
 * since their lanes have what they rounded away. */
static uint32_t choose_link(const struct calls *calls, const struct flow *flow, uint64_t place,
                            bool empty)
{
    const struct controls *controls = calls->links->controls;
    uint64_t shape = flow->what.count;
    uint64_t start =
        flow->wire == WIRE_INT8 && !empty ? random_next(&shape) >> 32 : flow->what.number;
    uint64_t turn = flow->stream->id % 65521 + start + place;
    const struct control *shard =
        controls_shard(controls, (uint32_t)(turn % controls->shards.count));
    return links_first_of(calls->links, shard) +
           (uint32_t)(turn / controls->shards.count % shard->remote.lanes);
}

static uint64_t window_cost(const struct calls *calls, const struct piece *piece)
{
    return max_u64(piece->header.size, calls->config->layout->frame_bytes / SMALLEST_SHARE);
}

static void feed_back(const struct calls *calls, const struct flow *flow, struct piece *piece)
{
    const struct site *site = flow->site;
    piece->header.count = piece->count;
    if (!site || !piece->in)
        return;
    piece->residual = site->residual + ((const float *)piece->in - site->floats);
    piece->header.site = site->id;
    /* A lane has its share of each site, give or take a piece. */
    piece->header.kept = min_u64(calls->sites.kept, 2 * calls->sites.kept / calls->links->count +
                                                        (uint64_t)calls->sites.count *
                                                            calls->config->layout->frame_bytes);
}

static void cut_piece(struct calls *calls, struct flow *flow, struct piece *piece)
{
    const struct call *call = flow->call;
    uint32_t number = flow->queued++;
    bool empty = flow->wire == WIRE_INT8 && number == 0;
    uint32_t index = number - (flow->wire == WIRE_INT8 && !empty), segment = index % flow->segments;
    uint64_t first = (uint64_t)(index / flow->segments) * flow->piece_count;
    size_t width = element_bytes(flow->what.type);
    size_t within = first * width, across = within + segment * flow->what.count * width;
    bool scatters = flow->what.kind == CALL_REDUCE_SCATTER,
         gathers = flow->what.kind == CALL_ALL_GATHER;
    bool own = segment == call->comm->rank;
    *piece = (struct piece){
        .flow = flow,
        .header = PB__CONTRIBUTION__INIT,
        .count = (uint32_t)min_u64(empty ? 0 : flow->piece_count, flow->what.count - first)};
    Pb__Contribution *header = &piece->header;
    header->call = &flow->what;
    header->stream = flow->stream->id;
    header->piece = number;
    header->rank = is_ranked(calls) ? calls->config->seat.rank : call->comm->rank;
    header->parties = !is_ranked(calls) ? 0 : flow->peer == NO_PEER ? call->comm->size : 2;
    header->size =
        (uint32_t)(flow->wire ? wires[flow->wire].size_bytes(piece->count) : piece->count * width);
    header->wire = flow->wire;
    header->gives = piece->count > 0 && flow->gives && (own || !gathers);
    header->takes = piece->count > 0 && flow->takes && (gathers ? !own : own || !scatters);
    header->weight = call->weight;
    header->position = call->position;
    if (header->gives)
        piece->in = flow->in + (scatters ? across : within);
    if (header->takes || (gathers && piece->count > 0))
        piece->out = flow->out + (gathers ? across : within);
    if (flow->wire == WIRE_INT8)
        feed_back(calls, flow, piece);
    uint32_t link = choose_link(calls, flow, index / flow->segments + segment, empty);
    STAILQ_INSERT_TAIL(&calls->queued[link], piece, link);
    links_note_news(calls->links, link);
    flow->stream->window_used += window_cost(calls, piece);
}

static void fill_window(struct calls *calls, struct stream *stream)
{
    uint64_t window =
        (uint64_t)WINDOW_PIECES * calls->links->count * calls->config->layout->frame_bytes;
    for (struct flow *flow;
         stream->window_used < window && (flow = STAILQ_FIRST(&stream->flows));) {
        struct piece *piece = STAILQ_FIRST(&calls->spare);
        if (piece)
            STAILQ_REMOVE_HEAD(&calls->spare, link);
        else if (!(piece = malloc(sizeof *piece))) {
            calls->starved = calls->config->host->needs_poll = true;
            return;
        }
        cut_piece(calls, flow, piece);
        if (flow->queued == flow->pieces)
            STAILQ_REMOVE_HEAD(&stream->flows, link);
    }
    if (stream->window_used == 0) {
        LIST_REMOVE(stream, link);
        free(stream);
    }
}

struct piece *calls_take_piece(struct calls *calls, uint32_t link)
{
    struct piece *piece = STAILQ_FIRST(&calls->queued[link]);
    if (piece)
        STAILQ_REMOVE_HEAD(&calls->queued[link], link);
    return piece;
}

void calls_drop_piece(struct calls *calls, struct piece *piece)
{
    STAILQ_INSERT_HEAD(&calls->spare, piece, link);
}

static void forget(struct calls *calls, struct call *call)
{
    TAILQ_REMOVE(&calls->open, call, link);
    site_release(call->flows->site);
    free(call);
}

void calls_end_piece(struct calls *calls, struct piece *piece, bool missing)
{
    struct flow *flow = piece->flow;
    struct call *call = flow->call;
    calls->stalled_ms = 0;
    call->lacked_root |= missing;
    calls->spoilt |= missing && (int)flow->what.root == calls->donor;
    call->open_flows -= ++flow->answered == flow->pieces;
    flow->stream->window_used -= window_cost(calls, piece);
    calls_drop_piece(calls, piece);
    fill_window(calls, flow->stream);
    if (call->open_flows > 0)
        return;
    calls->config->host->progressed = true;
    if (call->lacked_root)
        call->result = LW_ELOST;
    else
        forget(calls, call);
}

/* ---- Beginning a call */

static struct stream *find_stream(struct calls *calls, uint64_t id, bool shared)
{
    struct stream *stream = shared ? LIST_FIRST(&calls->streams) : NULL;
    while (stream && stream->id != id)
        stream = LIST_NEXT(stream, link);
    if (!stream && (stream = calloc(1, sizeof *stream))) {
        stream->id = id;
        STAILQ_INIT(&stream->flows);
        LIST_INSERT_HEAD(&calls->streams, stream, link);
    }
    return stream;
}

/* A call of middling size still spreads over all links. */
static void start_flow(struct calls *calls, struct call *call, struct flow given,
                       uint64_t stream_id)
{
    struct flow *flow = &call->flows[call->flow_count++];
    uint64_t most_bytes = calls->config->layout->frame_bytes, count = given.what.count;
    *flow = given;
    flow->call = call;
    flow->segments = count > 0 && flow->segments ? flow->segments : 1;
    bool narrow = call_reduces(&flow->what) && flow->what.type == ELEMENT_F32 &&
                  flow->what.reduction <= REDUCE_MEAN &&
                  count * sizeof(float) >= most_bytes / NARROWED_SHARE;
    flow->wire = narrow ? calls->config->spec->wire : WIRE_FP32;
    size_t width = element_bytes(flow->wire == WIRE_BF16 ? ELEMENT_BF16 : flow->what.type);
    if (flow->wire == WIRE_INT8) { /* its pieces are whole blocks, with room for their scales */
        width = 1;
        most_bytes = most_bytes / INT8_BLOCK_BYTES * INT8_BLOCK;
        flow->site = flow->gives ? sites_take(&calls->sites, stream_id, (const float *)flow->in,
                                              count * flow->segments)
                                 : NULL;
    }
    /* Whole rounds over the links, so that none carries a piece more than another. */
    uint64_t bytes = count * width, links = calls->links->count;
    uint64_t rounds = max_u64(divide_up(bytes, most_bytes * links), divide_up(4, flow->segments));
    uint64_t least_bytes = most_bytes / SMALLEST_SHARE / (flow->wire == WIRE_INT8 ? 4 : 1);
    uint64_t even_bytes = max_u64(divide_up(bytes, rounds * links), least_bytes);
    even_bytes = round_up(even_bytes, flow->wire == WIRE_INT8 ? INT8_BLOCK : 8);
    flow->piece_count = (uint32_t)(min_u64(even_bytes, most_bytes) / width);
    flow->pieces = (uint32_t)max_u64(divide_up(count, flow->piece_count), 1) * flow->segments +
                   (flow->wire == WIRE_INT8);
    call->open_flows++;
    /* The pairs of an all_to_all go by its number, and so need no order among calls. */
    flow->stream =
        find_stream(calls, stream_id, flow->peer == NO_PEER || call_is_pairwise(&flow->what));
    if (!flow->stream) {
        calls->starved = calls->config->host->needs_poll = true;
        return;
    }
    STAILQ_INSERT_TAIL(&flow->stream->flows, flow, link);
    fill_window(calls, flow->stream);
}

static void start_pair(struct calls *calls, struct call *call, struct flow flow, uint64_t tag)
{
    uint32_t own = calls->config->seat.rank;
    uint32_t from = flow.gives ? own : flow.peer, to = flow.gives ? flow.peer : own;
    start_flow(calls, call, flow, comm_stream(call->comm, from, to, tag));
}

/* Each rank begins with its neighbours, so that none is everybody's first. */
static void start_pairs(struct calls *calls, struct call *call, const struct order *order,
                        Pb__Call what)
{
    const struct comm *comm = call->comm;
    size_t in_at[MAX_WORKERS + 1] = {0}, out_at[MAX_WORKERS + 1] = {0},
                               width = element_bytes(what.type);
    for (uint32_t i = 0; i < comm->size; i++) {
        in_at[i + 1] = in_at[i] + (size_t)order->in_counts[i] * width;
        out_at[i + 1] = out_at[i] + (size_t)order->out_counts[i] * width;
    }
    for (uint32_t distance = 1; distance < comm->size; distance++) {
        uint32_t to = (comm->rank + distance) % comm->size,
                 from = (comm->rank + comm->size - distance) % comm->size;
        struct flow sent = {.what = what, .peer = comm_world_rank(comm, (int)to), .gives = true};
        struct flow received = {
            .what = what, .peer = comm_world_rank(comm, (int)from), .takes = true};
        if ((sent.what.count = (uint64_t)order->in_counts[to]))
            sent.in = (const uint8_t *)order->in + in_at[to];
        if ((received.what.count = (uint64_t)order->out_counts[from]))
            received.out = (uint8_t *)order->out + out_at[from];
        start_pair(calls, call, sent, ALL_TO_ALL_TAG);
        start_pair(calls, call, received, ALL_TO_ALL_TAG);
    }
}

static int report_loss(const struct call *call, struct error *error)
{
    error_format(error,
                 call && call->lacked_root
                     ? "the worker that was to broadcast has gone"
                     : "this worker has lost its place in the step; go on with lw_next_step");
    return LW_ELOST;
}

int64_t calls_begin(struct calls *calls, const struct order *order, struct error *error)
{
    const struct comm *comm = calls->comms->all[order->comm];
    if (calls->spoilt || calls->member->phase != PHASE_RUNNING) {
        calls->spoilt = true;
        return report_loss(NULL, error);
    }
    size_t flows = order->kind == CALL_ALL_TO_ALL ? 2 * (size_t)comm->size : 1;
    struct call *call =
        comm->size > 1 ? calloc(1, sizeof *call + flows * sizeof(struct flow)) : NULL;
    if (comm->size > 1 && !call)
        return out_of_memory(error);
    Pb__Call what = calls->last = comms_number_call(
        calls->comms, order, is_ranked(calls) ? 0 : calls->requests->token.step + 1);
    bool weighs = !is_ranked(calls) && order->reduction == REDUCE_MEAN;
    calls->weighed |= weighs;
    if (weighs)
        requests_use_token(calls->requests);
    if (!call)
        return ++calls->last_id;
    *call = (struct call){.id = ++calls->last_id,
                          .comm = comm,
                          .weight = weighs ? calls->weight : 1,
                          .position = calls->requests->token.end_position,
                          .result = CLIENT_WAIT};
    TAILQ_INSERT_TAIL(&calls->open, call, link);
    bool is_root = order->root == (int)comm->rank, pairwise = call_is_pairwise(&what);
    struct flow flow = {
        .what = what,
        .peer = pairwise ? what.root : NO_PEER,
        .in = order->in,
        .out = order->out,
        .gives = order->kind == CALL_BROADCAST ? is_root
                                               : order->kind != CALL_RECEIVE && call->weight > 0,
        .takes = order->out &&
                 (order->kind == CALL_BROADCAST ? !is_root : order->kind != CALL_REDUCE || is_root),
        .segments =
            order->kind == CALL_ALL_GATHER || order->kind == CALL_REDUCE_SCATTER ? comm->size : 1,
    };
    if (pairwise)
        start_pair(calls, call, flow, (uint32_t)order->tag);
    else
        start_flow(calls, call, flow, comm->id);
    if (order->kind == CALL_ALL_TO_ALL)
        start_pairs(calls, call, order, what);
    return call->id;
}

/* ---- Ends */

int calls_result(struct calls *calls, int64_t id, bool takes, struct error *error)
{
    if (id <= 0 || id > calls->last_id)
        return error_set(error, "there is no call %" PRId64 "; use what a collective returned", id);
    struct call *call = TAILQ_FIRST(&calls->open);
    while (call && call->id < id)
        call = TAILQ_NEXT(call, link);
    if (!call || call->id != id)
        return LW_OK;
    if (call->result == CLIENT_WAIT) {
        /* Its own part of the step is done, so the next token can be on its way. */
        if (takes && !is_ranked(calls) && call->flows->what.reduction == REDUCE_MEAN)
            requests_ask(calls->requests, false);
        return CLIENT_WAIT;
    }
    if (calls->member->failure) {
        *error = calls->member->error;
        return calls->member->failure;
    }
    report_loss(call, error);
    if (takes)
        forget(calls, call);
    return LW_ELOST;
}

void calls_note_blocking(struct calls *calls, int64_t id)
{
    calls->blocking_id = id;
}

static const struct call *find_awaited(const struct calls *calls)
{
    const struct call *call, *oldest = NULL;
    TAILQ_FOREACH(call, &calls->open, link)
    {
        if (call->result == CLIENT_WAIT && call->id == calls->blocking_id)
            return call;
        oldest = !oldest && call->result == CLIENT_WAIT ? call : oldest;
    }
    return oldest;
}

const Pb__Call *calls_awaited(const struct calls *calls)
{
    const struct call *call = find_awaited(calls);
    return call ? &call->flows->what : NULL;
}

void calls_describe(const struct calls *calls, Pb__Heartbeat *heartbeat, struct call_text *text)
{
    const struct call *call = find_awaited(calls);
    if (calls->last_id == 0)
        return;
    *text = call_describe(call ? &call->flows->what : &calls->last);
    heartbeat->call = text->text;
    heartbeat->in_call = call != NULL;
    heartbeat->blocked = call && call->id == calls->blocking_id;
    heartbeat->stalled_ms = calls->stalled_ms;
    heartbeat->departures = calls->departure_count;
}

static void forget_all(struct calls *calls)
{
    for (struct call *call = TAILQ_FIRST(&calls->open), *next = NULL; call; call = next) {
        next = TAILQ_NEXT(call, link);
        forget(calls, call);
    }
}

void calls_begin_step(struct calls *calls)
{
    const Pb__Token *token = &calls->requests->token;
    forget_all(calls);
    comms_begin_step(calls->comms, token);
    calls->weight = token->samples;
    calls->spoilt = calls->weighed = false;
    calls->donor = -1;
}

void calls_set_weight(struct calls *calls, uint64_t weight)
{
    calls->weight = weight;
}

void calls_set_donor(struct calls *calls, int donor)
{
    calls->donor = donor;
}

bool calls_open(struct calls *calls)
{
    calls->queued = calloc(calls->links->count + 1, sizeof *calls->queued);
    for (uint32_t i = 0; calls->queued && i < calls->links->count; i++)
        STAILQ_INIT(&calls->queued[i]);
    return calls->queued != NULL;
}

void calls_close(struct calls *calls)
{
    for (uint32_t i = 0; calls->queued && i < calls->links->count; i++)
        STAILQ_CONCAT(&calls->spare, &calls->queued[i]);
    free(calls->queued);
    calls->queued = NULL;
    for (struct stream *stream = LIST_FIRST(&calls->streams), *next = NULL; stream; stream = next) {
        next = LIST_NEXT(stream, link);
        free(stream);
    }
    LIST_INIT(&calls->streams);
    struct call *call;
    TAILQ_FOREACH(call, &calls->open, link)
    {
        calls->spoilt |= call->result == CLIENT_WAIT;
        call->result = LW_ELOST;
    }
    calls->stalled_ms = 0;
}

void calls_free(struct calls *calls)
{
    forget_all(calls);
    for (struct piece *piece = STAILQ_FIRST(&calls->spare), *next = NULL; piece; piece = next) {
        next = STAILQ_NEXT(piece, link);
        free(piece);
    }
    sites_clear(&calls->sites);
    free(calls->departures);
}

/* ---- Ranks that have gone */

bool calls_hear_gone(struct calls *calls, const Pb__Gone *gone)
{
    uint32_t at = 0;
    while (at < calls->departure_count && calls->departures[at].rank != gone->rank)
        at++;
    if (at == calls->departure_count) {
        struct departure *list = reallocarray(calls->departures, at + 1, sizeof *list);
        if (!list)
            return false;
        list[calls->departure_count++] = (struct departure){.rank = gone->rank};
        snprintf(list[at].text, sizeof list[at].text, "rank %u (%.80s) %.120s", gone->rank,
                 gone->name, gone->reason);
        calls->departures = list;
    }
    calls->departures[at].links++;
    calls->stalled_ms = 0; /* the other lanes get their time, however long that rank was awaited */
    return true;
}

void calls_tick(struct calls *calls, uint64_t awake_ms)
{
    enum links_state state = links_state(calls->links);
    if (!find_awaited(calls) || state == LINKS_HELD_UP)
        calls->stalled_ms = 0;
    else if (state == LINKS_IDLE)
        calls->stalled_ms += awake_ms;
}

static bool needs(const struct call *call, uint32_t rank)
{
    for (const struct flow *flow = call->flows; flow < call->flows + call->flow_count; flow++) {
        bool party = flow->peer == rank || (flow->peer == NO_PEER && !call->comm->id);
        for (uint32_t i = 0; !party && flow->peer == NO_PEER && i < call->comm->size; i++)
            party = call->comm->ranks[i] == rank;
        if (party && flow->answered < flow->pieces)
            return true;
    }
    return false;
}

void calls_describe_loss(const struct calls *calls, const struct remote *shard, const char *reason,
                         struct error *text)
{
    const Pb__Call *call = calls_awaited(calls);
    error_format(text, "rank %u cannot %s%s, since it has lost shard %u at %s: %s",
                 calls->config->seat.rank, call ? "finish " : "make its next call",
                 call ? call_describe(call).text : "", shard->index, shard->address.text, reason);
    if (calls->departure_count > 0)
        error_append(text, ". Before that, %s", calls->departures->text);
}

/* A lane tells of a rank's going only after all that it had worked out with that rank. The first
 * rank to go is named too, since the others may have gone for that reason. */
int calls_find_doom(const struct calls *calls, struct error *reason)
{
    if (calls->starved)
        return out_of_memory(reason);
    const struct departure *first = calls->departures;
    for (uint32_t i = 0; i < calls->departure_count; i++) {
        const struct departure *gone = &first[i];
        if (gone->links < calls->links->count && calls->stalled_ms < DEPARTURE_PATIENCE_MS)
            continue;
        const struct call *call = TAILQ_FIRST(&calls->open);
        while (call && !needs(call, gone->rank))
            call = TAILQ_NEXT(call, link);
        if (!call)
            continue;
        error_format(reason, "rank %u cannot finish %s, since %s%s%s", calls->config->seat.rank,
                     call_describe(&call->flows->what).text, gone->text,
                     gone == first ? "" : ". Before that, ", gone == first ? "" : first->text);
        return LW_ECALL;
    }
    return LW_OK;
}
