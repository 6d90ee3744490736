/* Puts a lane's parts together, and hands each frame and each call of its job to the right one. */
#include "psd/lane/lane.h"

#include "psd/lane/get_put.h"
#include "psd/lane/meetings.h"
#include "psd/lane/mirror.h"
#include "psd/lane/rows.h"
#include "psd/lane/work.h"

struct lane {
    struct lane_config config;
    struct holdings holdings;
    struct pool pool;
    struct sums sums;
    struct keeper keeper;
    struct feeder feeder;
    struct row_step rows;
    struct pace pace;
    struct peers peers;
    struct slots slots;
    struct meetings meetings;
    struct connection *lost;
    struct channel nowhere; /* that parked workers have */
    bool halted;
};

struct connection {
    struct lane *lane;
    struct peer peer;
    struct work_stream work;
    struct row_stream rows;
    struct get_put get_put;
    struct attendee attendee;
    uint64_t parked_ms;
    struct connection *next_lost;
    struct error loss;
};

/* ---- Connections */

static void *route(void *owner, const struct frame *frame, struct error *error)
{
    struct connection *connection = owner;
    if (frame->type == MESSAGE_CONTRIBUTION)
        return attendee_route(&connection->attendee, frame, error);
    if (frame->type == MESSAGE_LOOKUP || frame->type == MESSAGE_ROW_PUSH)
        return rows_route(&connection->rows, frame, error);
    return frame->type == MESSAGE_PUT ? get_put_route(&connection->get_put, frame, error)
                                      : work_route(&connection->work, frame, error);
}

static int receive(void *owner, const struct frame *frame, struct error *error)
{
    struct connection *connection = owner;
    if (frame->type == MESSAGE_CONTRIBUTION)
        return attendee_receive(&connection->attendee, frame, error);
    if (frame->type == MESSAGE_LOOKUP || frame->type == MESSAGE_ROW_PUSH)
        return rows_receive(&connection->rows, frame, error);
    if (frame->type == MESSAGE_GET || frame->type == MESSAGE_PUT)
        return get_put_receive(&connection->get_put, frame, error);
    return frame->type == MESSAGE_HEARTBEAT ? 0 : work_receive(&connection->work, frame, error);
}

static void send_next(void *owner)
{
    struct connection *connection = owner;
    peer_begin_frame(&connection->peer);
    if (!answers_send(&connection->attendee.answers) && !work_send_values(&connection->work) &&
        !rows_send(&connection->rows))
        get_put_send(&connection->get_put);
}

static void remove_peer(struct lane *lane, struct peer *peer, const char *how)
{
    attendee_leave(&CONTAINER_OF(peer, struct connection, peer)->attendee, how);
    slots_note_removed(&lane->slots, peer->id, peers_remove(&lane->peers, peer));
}

static void give_up(struct connection *connection, const char *reason)
{
    struct lane *lane = connection->lane;
    error_format(&connection->loss, "%s", reason);
    struct error how;
    error_format(&how, "is lost: %s", reason);
    remove_peer(lane, &connection->peer, how.text);
    connection->next_lost = lane->lost;
    lane->lost = connection;
    lane->config.wake(lane->config.context);
}

static bool is_parked(const struct lane *lane, const struct peer *peer)
{
    return peer->port.channel == &lane->nowhere;
}

static bool open_streams(struct connection *connection)
{
    struct slots *slots = &connection->lane->slots;
    connection->work = (struct work_stream){.slots = slots, .peer = &connection->peer};
    connection->rows = (struct row_stream){.slots = slots, .peer = &connection->peer};
    rows_open(&connection->rows);
    return get_put_init(&connection->get_put, slots, &connection->peer);
}

static void close_streams(struct connection *connection)
{
    get_put_free(&connection->get_put);
    rows_free(&connection->rows);
}

/* The old channel is closed. Returns false when out of memory. */
static bool rewire(struct connection *connection, struct channel *channel)
{
    slots_note_unmapped(&connection->lane->slots, connection->peer.id);
    close_streams(connection);
    connection->parked_ms = 0;
    connection->attendee.answers.channel = channel;
    bool opened = open_streams(connection);
    return peer_rewire(&connection->peer, channel) && opened;
}

static void lose(void *owner, enum loss loss, const char *reason)
{
    struct connection *connection = owner;
    struct lane *lane = connection->lane;
    if (!lane->config.parks || loss == LOSS_NONSENSE || !rewire(connection, &lane->nowhere))
        give_up(connection, reason);
}

static void free_connection(struct peer *peer)
{
    struct connection *connection = CONTAINER_OF(peer, struct connection, peer);
    close_streams(connection);
    free(connection);
}

static struct connection *add_connection(struct lane *lane, uint32_t worker, const char *name,
                                         struct seat seat, struct channel *channel)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    connection->lane = lane;
    if (!open_streams(connection) ||
        !peers_add(&lane->peers, &connection->peer, worker, name, channel)) {
        free_connection(&connection->peer);
        return NULL;
    }
    attendee_enter(&connection->attendee, &lane->meetings, &connection->peer, seat);
    return connection;
}

static struct connection *reconnect(struct lane *lane, struct peer *peer, struct channel *channel)
{
    struct connection *connection = CONTAINER_OF(peer, struct connection, peer);
    if (!is_parked(lane, peer))
        channel_close(peer->port.channel);
    if (rewire(connection, channel))
        return connection;
    give_up(connection, "psd is out of memory");
    return NULL;
}

/* The link to the worker's connection in the list of lost ones, or that list's end. */
static struct connection **find_lost(struct lane *lane, uint32_t worker)
{
    struct connection **link = &lane->lost;
    while (*link && (*link)->peer.id != worker)
        link = &(*link)->next_lost;
    return link;
}

bool lane_attach(struct lane *lane, uint32_t worker, const char *name, struct seat seat,
                 struct channel *channel)
{
    static const struct channel_handler handler = {
        .route = route, .receive = receive, .drained = send_next, .lost = lose};
    struct peer *peer = peers_find(&lane->peers, worker);
    struct channel *given = channel ? channel : &lane->nowhere;
    struct connection *connection = *find_lost(lane, worker) ? NULL
                                    : peer                   ? reconnect(lane, peer, given)
                                           : add_connection(lane, worker, name, seat, given);
    if (channel && !connection)
        channel_close(channel);
    if (!channel || !connection)
        return connection != NULL;
    channel_adopt(channel, &handler, connection);
    Pb__Linked linked = PB__LINKED__INIT;
    linked.mapped = connection->peer.port.transport->mapped;
    channel_send(channel, &linked.base);
    return true;
}

void lane_detach(struct lane *lane, Pb__WorkerReport *record, const char *farewell, const char *how)
{
    struct peer *peer = peers_find(&lane->peers, record->id);
    struct connection **lost = find_lost(lane, record->id);
    if (peer) {
        if (farewell && !is_parked(lane, peer))
            channel_refuse(peer->port.channel, false, "%s", farewell);
        else
            channel_close(peer->port.channel);
        remove_peer(lane, peer, how);
    } else if (*lost) {
        peer = &(*lost)->peer;
        *lost = (*lost)->next_lost;
    } else {
        return;
    }
    ledger_report(&lane->pace.ledger, &peer->meter.account, 0, record);
    free_connection(peer);
}

uint32_t lane_find_loss(const struct lane *lane, struct error *reason)
{
    if (lane->lost)
        *reason = lane->lost->loss;
    return lane->lost ? lane->lost->peer.id : 0;
}

void lane_tick(struct lane *lane, uint64_t awake_ms, uint64_t limit_ms)
{
    if (lane->config.shelf)
        shelf_tidy(lane->config.shelf);
    feeder_tick(&lane->feeder, awake_ms, limit_ms);
    for (uint32_t i = lane->peers.count; i-- > 0;) {
        struct channel *channel = lane->peers.at[i]->port.channel;
        struct connection *connection = CONTAINER_OF(lane->peers.at[i], struct connection, peer);
        if (is_parked(lane, &connection->peer)) {
            connection->parked_ms += lane->slots.closed ? 0 : awake_ms;
            if (connection->parked_ms >= limit_ms)
                give_up(connection, "it lost a data connection, and brought no other");
        } else if (channel_count_silence(channel, awake_ms, channel->paused) >= limit_ms) {
            struct error reason;
            error_format(&reason, "its data connection was silent for %g s",
                         (double)limit_ms / 1000);
            channel_lose(channel, LOSS_BROKEN, reason.text);
        } else if (channel_is_drained(channel)) {
            Pb__Heartbeat heartbeat = PB__HEARTBEAT__INIT;
            heartbeat.unheard_ms =
                spec_has_calls(lane->config.live->job.spec) ? channel->silent_ms : 0;
            channel_send(channel, &heartbeat.base);
        }
    }
}

/* ---- News from the job, for which frames may have been put off */

void lane_tell_discord(struct lane *lane, uint64_t world, const char *reason)
{
    meetings_tell_discord(&lane->meetings, world, reason);
}

void lane_set_roster(struct lane *lane, const Pb__Roster *roster)
{
    slots_note_enrolled(&lane->slots, peers_enroll(&lane->peers, roster));
    peers_resume(&lane->peers);
}

void lane_barrier(struct lane *lane, uint64_t serial, struct point point, struct tensors *copy)
{
    slots_barrier(&lane->slots, serial, point, copy);
    peers_resume(&lane->peers);
}

void lane_cut_rows(struct lane *lane, void (*cut)(void *context, uint32_t lane), void *context)
{
    keeper_cut_rows(&lane->keeper, (struct row_cutter){cut, context, lane->config.index});
}

void lane_seal(struct lane *lane, bool sealed)
{
    keeper_seal(&lane->keeper, sealed);
    peers_resume(&lane->peers);
}

void lane_go_on(struct lane *lane)
{
    slots_set_closed(&lane->slots, false);
}

/* ---- Copies */

bool lane_add_feed(struct lane *lane, const struct feed_plan *plan, struct feed **feed,
                   uint8_t *sections)
{
    return feeder_add(&lane->feeder, plan, feed, sections);
}

void lane_end_feeds(struct lane *lane, enum feed_role role)
{
    feeder_end(&lane->feeder, role);
}

void lane_find_feed_loss(const struct lane *lane, enum feed_role role, struct error *reason)
{
    feeder_find_loss(&lane->feeder, role, reason);
}

bool lane_is_level(const struct lane *lane, const uint64_t *step)
{
    bool level = feeder_is_level(&lane->feeder) && (!step || lane->feeder.all_pending == 0);
    for (uint32_t i = 0; level && step && !lane->holdings.spec->async && i < lane->holdings.count;
         i++)
        level = lane->slots.at[i].version >= *step;
    return level;
}

/* In async mode, a push of a worker that has gone may yet be on its way. */
void lane_halt(struct lane *lane, const struct point *halt)
{
    lane->halted = halt != NULL;
    if (lane->holdings.spec->async)
        slots_set_closed(&lane->slots, lane->halted);
    else if (halt)
        slots_advance(&lane->slots, halt->step, halt->position, false);
}

static uint64_t version_of(void *lane, uint32_t index)
{
    return ((const struct lane *)lane)->slots.at[index].version;
}

static void release(void *owner, uint32_t index)
{
    struct lane *lane = owner;
    slot_release(&lane->slots, index);
    if (lane->halted && lane->feeder.all_pending == 0)
        lane->config.wake(lane->config.context);
}

static void ignore(struct channel *channel UNUSED)
{
}

/* ---- Snapshots and reports */

void lane_copy_some(struct lane *lane)
{
    keeper_copy_some(&lane->keeper);
}

enum snapshot_state lane_snapshot_state(const struct lane *lane)
{
    if (lane->keeper.unkept > 0)
        return SNAPSHOT_PENDING;
    return lane->keeper.missed ? SNAPSHOT_MISSED : SNAPSHOT_WHOLE;
}

void lane_trace(struct lane *lane, struct trace_ring *ring)
{
    lane->pace.ledger.ring = ring;
}

void lane_progress(const struct lane *lane, struct point *point)
{
    point_raise(point, lane->slots.reach.step, lane->slots.reach.position);
}

void lane_report(struct lane *lane, Pb__WorkerReport *const *records, uint32_t count)
{
    uint64_t horizon = lane->keeper.sealed ? 0 : lane->slots.reach.step;
    ledger_catch_up(&lane->pace.ledger);
    for (uint32_t i = 0; i < count; i++) {
        struct peer *peer = peers_find(&lane->peers, records[i]->id);
        if (peer)
            ledger_report(&lane->pace.ledger, &peer->meter.account, horizon, records[i]);
    }
}

/* ---- The lane */

struct lane *lane_create(const struct lane_config *config)
{
    struct lane *lane = calloc(1, sizeof *lane);
    if (!lane) {
        mirror_destroy(config->mirror);
        return NULL;
    }
    const struct holdings *holdings = &lane->holdings;
    *lane = (struct lane){
        .config = *config,
        .pool.block_bytes = config->live->layout.frame_bytes,
        .keeper = {holdings, config->wake, .context = config->context},
        .feeder = {holdings, config->shelf, &lane->slots.reach, &lane->keeper.serial, lane,
                   version_of, release, config->wake, .context = config->context},
        .rows = {holdings, config->shelf, .feeder = &lane->feeder},
        .nowhere.changed = ignore,
        .peers = {holdings, &lane->pool, .pace = &lane->pace},
        .slots = {holdings, &lane->sums, &lane->peers, &lane->keeper, &lane->rows, &lane->feeder,
                  config->log, .closed = config->takes_over},
        .meetings = {&lane->slots, .blocks.piece_bytes = config->live->layout.frame_bytes},
    };
    struct point reach = config->live->part.point;
    lane->slots.passed_barrier = config->mirror ? mirror_barrier(config->mirror) : 0;
    uint64_t *versions =
        config->mirror ? mirror_bequeath(config->mirror, &lane->holdings, &reach) : NULL;
    bool made = (versions ||
                 holdings_init(&lane->holdings, config->live, config->index, config->lane_count)) &&
                sums_init(&lane->sums, holdings, &lane->pool) && keeper_init(&lane->keeper) &&
                feeder_init(&lane->feeder) && peers_init(&lane->peers) &&
                slots_init(&lane->slots, versions, reach);
    free(versions);
    if (!made) {
        lane_destroy(lane);
        return NULL;
    }
    pace_init(&lane->pace, holdings, config->index, config->now_ns, config->thread_cpu_ns);
    return lane;
}

void lane_destroy(struct lane *lane)
{
    while (lane->lost)
        lane_detach(lane, &(Pb__WorkerReport){.id = lane->lost->peer.id}, NULL, NULL);
    lane_trace(lane, NULL);
    while (lane->peers.count > 0) {
        struct peer *peer = lane->peers.at[lane->peers.count - 1];
        channel_close(peer->port.channel);
        attendee_leave(&CONTAINER_OF(peer, struct connection, peer)->attendee, NULL);
        peers_remove(&lane->peers, peer);
        free_connection(peer);
    }
    meetings_free(&lane->meetings);
    feeder_free(&lane->feeder);
    slots_free(&lane->slots);
    row_step_free(&lane->rows);
    peers_free(&lane->peers);
    keeper_free(&lane->keeper);
    sums_free(&lane->sums);
    pool_free(&lane->pool);
    holdings_free(&lane->holdings);
    free(lane);
}
