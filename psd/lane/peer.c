#include "psd/lane/peer.h"

#include <string.h>

/* ---- Values out */

static void note_given(struct peer *peer, uint32_t index, size_t size_bytes)
{
    const struct holding *holding = &peer->peers->holdings->at[index];
    meter_note_value(&peer->meter, holding, size_bytes);
    if (size_bytes > 0)
        peer->editions[index] = holding->shown.edition;
}

/* What a frame has to bring it. */
static struct view view_for(const struct peer *peer, uint32_t index)
{
    const struct holding *holding = &peer->peers->holdings->at[index];
    if (peer->port.transport->mapped)
        return (struct view){.form = VALUE_WHOLE};
    struct view view = shown_view(&holding->shown, holding->chunk->count, peer->editions[index]);
    return peer->exact && view.form != VALUE_SAME
               ? (struct view){VALUE_WHOLE, holding->value, holding_bytes(holding)}
               : view;
}

void peer_offer(struct peer *peer, uint32_t index, uint64_t version, struct point reach)
{
    uint8_t flags = peer->flags[index];
    bool due = (flags & (PEER_GRANTED | PEER_ANSWERED)) == PEER_GRANTED && version >= peer->floor;
    if (!due && !(flags & PEER_READY)) /* one that is queued goes as the version that it has now */
        return;
    const struct holding *holding = &peer->peers->holdings->at[index];
    if (peer->editions[index] != holding->shown.edition)
        note_given(peer, index,
                   peer->port.transport->offer(&peer->port, holding, peer->exact, reach));
    peer->flags[index] |= PEER_READY;
    bitset_add(&peer->ready, index);
    channel_wake(peer->port.channel);
}

void peer_withdraw(struct peer *peer, uint32_t index)
{
    peer->flags[index] &= ~PEER_READY;
    bitset_remove(&peer->ready, index);
}

static void begin_reading(struct peer *peer, uint32_t index)
{
    peer->flags[index] |= PEER_READING;
    peer->reading[peer->reading_count++] = index;
    peer->peers->readers[index]++;
}

static void end_reading(struct peer *peer)
{
    for (uint32_t i = 0; i < peer->reading_count; i++) {
        peer->flags[peer->reading[i]] &= ~PEER_READING;
        peer->peers->readers[peer->reading[i]]--;
    }
    peer->reading_count = 0;
}

void peers_evict_readers(struct peers *peers, uint32_t index)
{
    for (uint32_t i = 0; peers->readers[index] > 0 && i < peers->count; i++) {
        if (peers->at[i]->flags[index] & PEER_READING) {
            channel_spill(peers->at[i]->port.channel);
            end_reading(peers->at[i]);
        }
    }
}

void peer_begin_frame(struct peer *peer)
{
    end_reading(peer);
    peer->port.gather.count = peer->port.gather.size = 0;
}

/* The lowest chunks go first, since forward needs them first. */
bool peer_add_value(struct peer *peer, Pb__Values *values)
{
    struct port *port = &peer->port;
    if (peer->ready.count == 0 || values->n_chunks == MAX_FRAME_CHUNKS)
        return false;
    uint32_t index = bitset_lowest(&peer->ready);
    struct view view = view_for(peer, index);
    if (port->gather.size + view.size_bytes > peer->peers->pool->block_bytes)
        return false;
    bitset_pop(&peer->ready);
    size_t size = port->transport->send(port, view);
    note_given(peer, index, size);
    if (size > 0)
        begin_reading(peer, index);
    if (peer->flags[index] & PEER_LATE)
        values->late[values->n_late++] = index;
    peer->flags[index] &= ~(PEER_GRANTED | PEER_READY | PEER_LATE);
    values->forms[values->n_chunks] = view.form;
    values->chunks[values->n_chunks++] = index;
    return true;
}

void peer_add_state(struct peer *peer, uint32_t index)
{
    const struct holdings *holdings = peer->peers->holdings;
    for (unsigned i = 1; i <= holdings->at[index].chunk->updater.arrays; i++)
        gather_add(&peer->port.gather, holding_array(holdings, index, i),
                   holding_bytes(&holdings->at[index]));
    begin_reading(peer, index);
}

/* ---- The roster */

bool peer_note_work(struct peer *peer, const Pb__Work *work)
{
    bool rises = !peer->peers->holdings->spec->async && work->step > peer->floor;
    meter_note_work(&peer->meter, work);
    peer->floor = rises ? work->step : peer->floor;
    if (work->exact && !peer->exact)
        memset(peer->editions, 0, peer->peers->holdings->count * sizeof *peer->editions);
    peer->exact |= work->exact;
    return rises;
}

uint64_t peers_enroll(struct peers *peers, const Pb__Roster *roster)
{
    uint64_t earliest = NEVER;
    size_t at = 0;
    for (uint32_t i = 0; i < peers->count; i++) {
        struct peer *peer = peers->at[i];
        while (at < roster->n_workers && roster->workers[at] < peer->id)
            at++;
        if (at < roster->n_workers && roster->workers[at] == peer->id &&
            peer->first_step == NEVER) {
            peer->first_step = roster->first_steps[at];
            meter_enroll(&peer->meter, peer->first_step);
            earliest = min_u64(earliest, peer->first_step);
        }
    }
    peers->roster_version = roster->version;
    return earliest;
}

void peers_resume(const struct peers *peers)
{
    for (uint32_t i = 0; i < peers->count; i++)
        channel_resume(peers->at[i]->port.channel);
}

/* ---- Coming and going */

/* How many peers have a lower id. */
static uint32_t rank_of(const struct peers *peers, uint32_t id)
{
    uint32_t low = 0, high = peers->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (peers->at[middle]->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

struct peer *peers_find(const struct peers *peers, uint32_t id)
{
    uint32_t rank = rank_of(peers, id);
    return rank < peers->count && peers->at[rank]->id == id ? peers->at[rank] : NULL;
}

static bool make_room(struct peers *peers)
{
    if (peers->count < peers->capacity)
        return true;
    uint32_t capacity = 2 * peers->capacity + 4;
    struct peer **at = realloc(peers->at, capacity * sizeof(struct peer *));
    if (at) {
        peers->at = at;
        peers->capacity = capacity;
    }
    return at != NULL;
}

static void free_peer(struct peer *peer)
{
    port_close(&peer->port);
    row_stage_clear(&peer->stage);
    bitset_free(&peer->ready);
    free(peer->flags);
    free(peer->editions);
}

bool peers_add(struct peers *peers, struct peer *peer, uint32_t id, const char *name,
               struct channel *channel)
{
    *peer = (struct peer){.peers = peers, .id = id, .first_step = NEVER};
    peer->flags = calloc(peers->holdings->count + 1, 1);
    peer->editions = calloc(peers->holdings->count + 1, sizeof *peer->editions);
    if (!peer->flags || !peer->editions || !bitset_init(&peer->ready, peers->holdings->count) ||
        !make_room(peers) || !port_open(&peer->port, channel, peers->holdings, peers->pool)) {
        free_peer(peer);
        return false;
    }
    meter_start(&peer->meter, peers->pace, id, name, peer->port.transport->mapped);
    uint32_t rank = rank_of(peers, id);
    memmove(&peers->at[rank + 1], &peers->at[rank],
            (peers->count++ - rank) * sizeof(struct peer *));
    peers->at[rank] = peer;
    return true;
}

bool peer_rewire(struct peer *peer, struct channel *channel)
{
    const struct peers *peers = peer->peers;
    end_reading(peer);
    port_close(&peer->port);
    row_stage_clear(&peer->stage);
    for (uint32_t i = 0; i < peers->holdings->count; i++) {
        peer_withdraw(peer, i);
        peer->flags[i] &= PEER_ANSWERED;
        peer->editions[i] = 0;
    }
    return port_open(&peer->port, channel, peers->holdings, peers->pool);
}

uint32_t peers_remove(struct peers *peers, struct peer *peer)
{
    uint32_t rank = rank_of(peers, peer->id);
    memmove(&peers->at[rank], &peers->at[rank + 1],
            (--peers->count - rank) * sizeof(struct peer *));
    ledger_remove(&peers->pace->ledger, &peer->meter.account);
    end_reading(peer);
    free_peer(peer);
    return rank;
}

bool peers_init(struct peers *peers)
{
    peers->readers = calloc(peers->holdings->count + 1, sizeof *peers->readers);
    return peers->readers != NULL;
}

void peers_free(struct peers *peers)
{
    free(peers->readers);
    free(peers->at);
}
