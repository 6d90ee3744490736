/* Byte streams with small buffers, which deliver after random delays and in random pieces. The
 * order of calls on a channel is that of proto/net/socket.c. */
#include <stdio.h>
#include <sys/mman.h>

#include "tests/sim/sim.h"

/* As the kernel and proto/net/net.c have them. */
#define SYN_PAUSE_US (1000 * MS)
#define SYN_TRIES 4

struct mapping {
    uint8_t *pages;
    size_t size;
    unsigned holders;
};

/* One side of a connection, in the kernel. */
struct socket {
    struct timer timer; /* there is something to read, or room to write */
    struct socket *peer;
    struct end *end;       /* NULL before it is accepted, and after it is closed */
    struct server *server; /* that is to accept it */
    struct mapping *mapping;
    const uint64_t *cut_until_us;
    uint32_t latency_us;
    struct socket *next_call;
    bool closed, at_end, blocked, turned_away;
    bool deaf; /* nothing more arrives, not even the end */
    size_t size, capacity;
    uint8_t inbox[];
};

struct mapping *mapping_create(const struct arenas *arenas)
{
    struct mapping *mapping = sim_alloc(sizeof *mapping);
    *mapping = (struct mapping){.size = 2 * arenas->size_bytes, .holders = 1};
    mapping->pages = mmap(NULL, mapping->size, PROT_READ | PROT_WRITE, MAP_SHARED, arenas->fd, 0);
    if (mapping->pages == MAP_FAILED)
        sim_fail("cannot map a worker's arenas");
    return mapping;
}

bool mapping_release(struct mapping *mapping)
{
    if (mapping && --mapping->holders == 0)
        munmap(mapping->pages, mapping->size);
    return mapping && mapping->holders > 0;
}

static void notify(struct socket *socket)
{
    if (!socket->closed && !socket->timer.serial && socket->timer.owner)
        timer_arm(&socket->timer, below(socket->latency_us));
}

static void make_due(struct channel *channel)
{
    struct end *end = CONTAINER_OF(channel, struct end, channel);
    struct process *process = end->process;
    if (end->due)
        return;
    end->due = true;
    end->next_due = NULL;
    *(process->first_due ? &process->last_due->next_due : &process->first_due) = end;
    process->last_due = end;
}

static struct end *create_end(struct socket *socket)
{
    struct end *end = memset(sim_resize(NULL, sizeof *end), 0, sizeof *end);
    end->channel.changed = make_due;
    end->process = socket->timer.owner;
    end->socket = socket;
    end->channel.round_trip_us = socket->latency_us;
    end->next = end->process->ends;
    end->process->ends = socket->end = end;
    const struct process *other = socket->peer->timer.owner;
    snprintf(end->channel.peer, sizeof end->channel.peer, "%s:1", other ? other->name : "nobody");
    return end;
}

/* Closing with unread bytes resets the connection, which may cost the peer its own. */
static void close_socket(struct socket *socket, bool silently)
{
    socket->closed = true;
    if (socket->size > 0 && one_in(2))
        socket->peer->size = below(socket->peer->size + 1);
    socket->peer->at_end |= !silently;
    notify(socket->peer);
}

static void destroy(struct end *end)
{
    struct end **link = &end->process->ends;
    while (*link != end)
        link = &(*link)->next;
    *link = end->next;
    if (end->socket) {
        if (!end->socket->closed)
            close_socket(end->socket, false);
        mapping_release(end->socket->mapping);
        end->socket->end = NULL;
    }
    sim_cases[CASE_SPILL] += end->channel.spill != NULL;
    channel_free(&end->channel);
    free(end);
}

/* Returns whether there may be more to write at once. */
static bool write_once(struct end *end)
{
    struct socket *socket = end->socket;
    struct iovec parts[CHANNEL_MAX_OUTPUTS];
    if (!socket || socket->blocked)
        return false;
    struct socket *to = socket->peer;
    unsigned count = channel_output(&end->channel, parts);
    size_t sent = 0;
    for (unsigned i = 0; i < count; i++) {
        size_t size = min_u64(parts[i].iov_len, to->capacity - to->size);
        memcpy(to->inbox + to->size, parts[i].iov_base, size);
        to->size += size;
        sent += size;
        socket->blocked |= size < parts[i].iov_len;
    }
    if (sent == 0)
        return false;
    channel_sent(&end->channel, sent);
    notify(to);
    return !socket->blocked;
}

static void serve(struct end *end)
{
    struct channel *channel = &end->channel;
    if (channel_dispatch(channel))
        make_due(channel);
    if (channel->closed) {
        if (!end->due) {
            write_once(end);
            destroy(end);
        }
        return;
    }
    if (!channel->paused && !end->socket->deaf && (end->socket->size > 0 || end->socket->at_end))
        notify(end->socket);
    if (write_once(end))
        make_due(channel);
}

void wire_settle(struct process *process)
{
    do {
        while (process->first_due) {
            struct end *end = process->first_due;
            process->first_due = end->next_due;
            end->due = false;
            /* A lane's thread may be slow, and a loop may have used up its budget. */
            end->postponed = end->socket && !end->channel.closed && one_in(8 * world.split_odds);
            if (end->postponed)
                notify(end->socket);
            else
                serve(end);
        }
        if (process->settled)
            process->settled(process);
    } while (process->first_due);
}

static void accept_socket(struct socket *socket)
{
    struct channel *channel = &create_end(socket)->channel;
    struct mapping *offered = socket->peer->mapping;
    if (offered && socket->peer->end && !one_in(16)) {
        socket->mapping = offered;
        offered->holders++;
        channel->shared = offered->pages;
        channel->shared_size = offered->size;
    }
    shard_accept(socket->server->shard, channel);
}

static void read_once(struct socket *socket)
{
    struct channel *channel = &socket->end->channel;
    struct spans room = channel_input(channel);
    struct iovec input = room.count ? *room.parts : (struct iovec){0};
    size_t size = min_u64(input.iov_len, socket->size);
    if (socket->deaf)
        return;
    if (size > 0 && one_in(world.split_odds))
        size = between(1, size);
    if (size > 0) {
        if (sim_verbosity > 1 && size > 3 && memcmp(socket->inbox, "psd", 3) == 0 &&
            socket->inbox[3] != MESSAGE_HEARTBEAT && message_kind_of_type(socket->inbox[3]))
            trace("%s reads %s from %s", socket->timer.owner->name,
                  message_kind_of_type(socket->inbox[3])->descriptor->short_name, channel->peer);
        memcpy(input.iov_base, socket->inbox, size);
        socket->size -= size;
        memmove(socket->inbox, socket->inbox + size, socket->size);
        channel_received(channel, size);
        if (socket->peer->blocked)
            notify(socket->peer);
    } else if (input.iov_len > 0 && socket->at_end) {
        channel->turned_away = socket->turned_away;
        channel_lose(channel, LOSS_BROKEN, "the connection was closed");
    }
}

static bool is_held(struct socket *socket)
{
    struct straggler *straggler = &world.straggler;
    const uint8_t start[] = {'p', 's', 'd', (uint8_t)straggler->awaited};
    if (straggler->awaited && socket->server &&
        memmem(socket->inbox, socket->size, start, sizeof start))
        *straggler = (struct straggler){
            .socket = socket, .sender = socket->peer->timer.owner, .receiver = socket->server};
    return socket == straggler->socket;
}

void wire_release(struct straggler *straggler)
{
    notify(straggler->socket);
    *straggler = (struct straggler){0};
}

static void on_socket(struct timer *timer)
{
    struct socket *socket = CONTAINER_OF(timer, struct socket, timer);
    if (socket->closed || is_held(socket))
        return;
    if (socket->cut_until_us && *socket->cut_until_us > world.now_us) {
        uint64_t left_us = *socket->cut_until_us - world.now_us; /* an operator may end it sooner */
        timer_arm(timer,
                  min_u64(left_us, world.sets ? world.timeout_ms * MS : left_us) + below(20 * MS));
        return;
    }
    if (!socket->end)
        accept_socket(socket);
    socket->blocked = false;
    struct end *end = socket->end;
    if (!end->postponed) /* as in the real loop, all that was read is delivered first */
        read_once(socket);
    make_due(&end->channel);
    wire_settle(timer->owner);
}

static struct socket *create_socket(struct process *owner, const uint64_t *cut_until_us)
{
    size_t capacity = between(world.buffer_bytes / 2, world.buffer_bytes);
    struct socket *socket = sim_alloc(sizeof *socket + capacity);
    socket->timer = (struct timer){.fire = on_socket, .owner = owner};
    socket->cut_until_us = cut_until_us;
    socket->latency_us = world.latency_us * (one_in(8) ? 10 : 1);
    socket->capacity = capacity;
    return socket;
}

struct channel *wire_dial(struct process *from, struct server *server, const uint64_t *cut_until_us,
                          struct mapping *mapping)
{
    struct socket *near = create_socket(from, cut_until_us);
    struct socket *far = create_socket(server ? &server->process : NULL, cut_until_us);
    near->peer = far;
    far->peer = near;
    far->server = server;
    near->mapping = mapping;
    if (mapping)
        mapping->holders++;
    if (!server)
        close_socket(far, false);
    return &create_end(near)->channel;
}

struct dialling {
    struct timer timer;
    struct call_route route;
    struct socket *near;
    unsigned tries;
};

static void on_syn(struct timer *timer)
{
    struct dialling *call = CONTAINER_OF(timer, struct dialling, timer);
    struct socket *near = call->near, *far = near->peer;
    struct server *server = *call->route.server;
    bool answered = *call->route.out_cut_until_us <= world.now_us &&
                    *call->route.in_cut_until_us <= world.now_us &&
                    (server || !*call->route.silent);
    if (near->closed)
        return;
    if (!answered && ++call->tries < SYN_TRIES) {
        timer_arm(timer, SYN_PAUSE_US);
    } else if (!answered || !server) {
        near->turned_away = answered;
        near->cut_until_us = NULL;
        close_socket(far, false);
    } else {
        far->timer.owner = &server->process;
        far->server = server;
        far->next_call = server->process.calls;
        server->process.calls = far;
        notify(far);
    }
}

struct channel *wire_call(struct process *from, struct call_route route, struct mapping *mapping)
{
    struct socket *near = create_socket(from, route.in_cut_until_us);
    struct socket *far = near->peer = create_socket(NULL, route.out_cut_until_us);
    far->peer = near;
    near->mapping = mapping;
    if (mapping)
        mapping->holders++;
    struct dialling *call = sim_alloc(sizeof *call);
    *call = (struct dialling){{.fire = on_syn}, route, .near = near};
    timer_arm(&call->timer, below(world.latency_us));
    return &create_end(near)->channel;
}

struct channel *wire_move(struct channel *channel)
{
    struct end *old = CONTAINER_OF(channel, struct end, channel);
    struct end *end = create_end(old->socket);
    old->socket = NULL;
    channel_move(&end->channel, channel);
    return &end->channel;
}

const struct process *wire_peer(const struct channel *channel)
{
    return CONTAINER_OF(channel, struct end, channel)->socket->peer->timer.owner;
}

void wire_inject(struct end *end, const uint8_t *bytes, size_t size)
{
    struct channel *channel = &end->channel;
    if (channel->frame.header || channel->in.start < channel->in.end)
        return;
    struct spans room = channel_input(channel);
    struct iovec input = room.count ? *room.parts : (struct iovec){0};
    if (size == 0 || size > input.iov_len)
        return;
    memcpy(input.iov_base, bytes, size);
    channel_received(channel, size);
    make_due(channel);
    wire_settle(end->process);
}

void wire_damage(struct end *end, size_t at, uint8_t byte)
{
    if (end->socket && end->socket->size > 0)
        end->socket->inbox[at % end->socket->size] = byte;
}

static struct socket *choose_socket(const struct process *process)
{
    struct socket *chosen = NULL;
    unsigned count = 0;
    for (const struct end *end = process->ends; end; end = end->next) {
        const struct process *other = end->socket ? end->socket->peer->timer.owner : NULL;
        if (end->socket && (!world.between_shards || (other && !other->job)) && below(++count) == 0)
            chosen = end->socket;
    }
    return chosen;
}

void wire_forget_one(struct process *process)
{
    struct socket *chosen = choose_socket(process);
    if (!chosen)
        return;
    bool both = one_in(2), near = one_in(2);
    chosen->deaf |= both || near;
    chosen->peer->deaf |= both || !near;
}

void wire_reset_one(struct process *process)
{
    struct socket *chosen = choose_socket(process);
    if (!chosen)
        return;
    /* One side learns of it, and the other when that closes. */
    chosen = chosen->peer->end && one_in(2) ? chosen->peer : chosen;
    chosen->size = chosen->capacity = 0;
    chosen->at_end = true;
    notify(chosen);
}

void wire_sever(struct process *process, bool silently)
{
    process->dead = true;
    for (const struct end *end = process->ends; end; end = end->next) {
        if (end->socket)
            close_socket(end->socket, silently);
    }
    for (struct socket *call = process->calls; call; call = call->next_call) {
        if (!call->closed)
            close_socket(call, silently);
    }
}

void wire_free(struct process *process)
{
    for (struct end *end = process->ends, *next = NULL; end; end = next) {
        next = end->next;
        destroy(end);
    }
}
